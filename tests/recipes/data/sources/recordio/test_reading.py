import copy
import os
import pickle
import random
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

from fulgurite.data.recordio.headers import Headers
from fulgurite.recipes.data.sources.layouts import find_images, find_splits, require_classes
from fulgurite.recipes.data.sources.recordio import write_records
from fulgurite.recipes.errors import UserError

from ...folders import crowd, write_image, write_people
from .reference import MAGIC, found_in, im2rec, images_in, insightface, read, write


def awkward_bytes(rng):
    """The magic at every alignment, twice in a row, first and last."""
    return b"".join(
        rng.choice([MAGIC, MAGIC, rng.randbytes(rng.randint(1, 8))]) for _ in range(rng.randint(1, 9))
    )


def runs(rng, classes, most):
    return [label for label in range(classes) for _ in range(rng.randint(1, most))]


@pytest.fixture
def headers_read(monkeypatch):
    counts, real = [], Headers._read
    monkeypatch.setattr(
        Headers, "_read", lambda self, places: counts.append(len(places)) or real(self, places)
    )
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_what_is_written_is_read_back(tmp_path, any_size, seed):
    rng = random.Random(seed)
    images = [(label, awkward_bytes(rng)) for label in runs(rng, 6, 9)]
    assert write_records(tmp_path, images, (3, 5)) == len(images)
    records = read(tmp_path / "train.rec")
    assert records[0] == ([len(images) + 1, len(images) + 7], b"")
    assert [records[key + 1] for key in range(len(images))] == [([label], image) for label, image in images]
    assert found_in(find_images(tmp_path)) == [(str(label), image) for label, image in images]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [im2rec, insightface])
@pytest.mark.parametrize("seed", range(12))
def test_records_and_idx_lines_may_come_in_any_order_or_the_idx_be_missing(tmp_path, any_size, layout, seed):
    rng = random.Random(seed)
    numbers = rng.choices([1, 2, 7, 10, 2**24], k=8)  # gaps, and one person in several identity records
    records = layout([numbers[label] for label in runs(rng, 8, 9)], lambda _: awkward_bytes(rng))
    if seed % 2:
        rng.shuffle(records)
    idx = write(tmp_path / "train.rec", records).with_suffix(".idx")
    lines = idx.read_text().splitlines()
    idx.write_bytes(("\ufeff" + "\r\n\r\n".join(rng.sample(lines, len(lines)))).encode())
    with_idx = find_images(tmp_path)
    idx.unlink()
    for files in (with_idx, find_images(tmp_path)):
        assert found_in(files) == images_in(records)
        assert files.class_names == list(map(str, sorted(set(numbers))))
        assert files.keys.tolist() == sorted(key for key, _, image in records if image)


def test_a_label_vector_does_not_make_key_0_a_header(tmp_path, any_size):
    records = im2rec([[3, 9], [5, 9], [3, 9]])
    assert found_in(find_images(write(tmp_path / "a.rec", records))) == images_in(records)


@pytest.mark.parametrize("first", [1, 2**24 - 300, 2**24 + 1, 2**25 + 2, 2**26 + 3])
def test_identity_records_save_reads_even_where_float32_rounds_them(
    tmp_path, as_large, headers_read, caplog, first
):
    rng = random.Random(first)
    records = insightface(runs(rng, 25, 150), first=first)
    assert found_in(find_images(write(tmp_path / "train.rec", records))) == images_in(records)
    assert sum(headers_read) < len(records) / 5
    assert not caplog.text


@pytest.mark.parametrize("spans", ["none", "shifted", "scalar", "senseless"])
def test_labels_do_not_depend_on_the_identity_records(tmp_path, any_size, spans):
    records = insightface(runs(random.Random(0), 12, 30))
    change = {"shifted": lambda span: [key + 3 for key in span], "scalar": min}.get(
        spans, lambda _: [np.nan, -1e30]
    )
    records = [
        (key, change(label) if key and not image else label, image)
        for key, label, image in records
        if image or not key or spans != "none"
    ]
    assert found_in(find_images(write(tmp_path / "train.rec", records))) == images_in(records)


def test_images_are_the_records_that_hold_one(tmp_path, any_size):
    records = insightface([0] * 20 + [1] * 20)
    records[7], records[40] = (8, [0, 1], b""), (0, [39, 43], b"")
    files = find_images(write(tmp_path / "train.rec", records))
    assert (len(files), found_in(files)) == (39, images_in(records))


def test_a_pass_over_every_header_is_kept_until_a_file_changes(tmp_path, as_large, headers_read, cache):
    rec = write(tmp_path / "train.rec", im2rec([0, 1, 1]))
    find_images(rec)
    headers_read.clear()
    assert find_images(rec).labels.tolist() == [0, 1, 1]
    assert not headers_read
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train.idx", "train.rec"]

    (kept,) = (path for path in cache.rglob("*") if path.is_file())
    kept.write_bytes(kept.read_bytes()[:-200])
    assert find_images(rec).labels.tolist() == [0, 1, 1]
    os.utime(write(rec, im2rec([1, 1, 0])), (0, 0))
    assert find_images(rec).labels.tolist() == [1, 1, 0]


def test_no_folder_need_be_writable(tmp_path, as_large, monkeypatch):
    rec = write(tmp_path / "train.rec", im2rec([0, 1, 1]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(rec))
    assert len(find_images(rec)) == 3


def test_a_selection_keeps_names_and_renumbers_classes(tmp_path):
    records = im2rec([4, 9, 4, 30, 9])
    files = find_images(write(tmp_path / "train.rec", records))
    part = files.select(files.named(["train.rec, record 1", "train.rec, record 3", "a.jpg"]))
    for same in (part, copy.deepcopy(part), pickle.loads(pickle.dumps(part))):
        assert (same.class_names, same.labels.tolist()) == (["9", "30"], [0, 1])
        assert found_in(same) == images_in(records[1::2])
        assert same.path(1) == str(tmp_path / "train.rec, record 3")


def test_records_cost_a_few_bytes_and_a_spawned_worker_none(tmp_path):
    rec = write(tmp_path / "train.rec", im2rec(range(20_000)))
    tracemalloc.start()
    files = find_images(rec)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 40 * len(files)
    assert len(files.class_names) == 20_000
    sent = ForkingPickler.dumps(files)
    assert len(sent) < 4000
    assert found_in(pickle.loads(sent))[-1] == found_in(files)[-1]


@pytest.mark.parametrize(
    ("recs", "folders", "train", "validation"),
    [
        (["train.rec"], [], "train.rec", None),
        (["Faces v2.REC"], ["imgs"], "Faces v2.REC", None),
        (["val.rec"], [], "val.rec", None),
        (["TRAIN.rec", "Test.rec", "other.rec"], [], "TRAIN.rec", "Test.rec"),
        (["cars_train.rec", "cars_val.rec"], [], "cars_train.rec", "cars_val.rec"),
        (["cars.rec", "val.rec"], [], "cars.rec", "val.rec"),
        (["train.rec"], ["val"], "train.rec", "val"),
        (["val.rec"], ["train"], "train", "val.rec"),
        (["train/a.rec", "val/b.rec"], [], "train", "val"),
    ],
)
def test_the_parts_of_a_set_are_found(tmp_path, recs, folders, train, validation):
    for name in recs:
        write(tmp_path / name, im2rec([0, 0, 1, 1]))
    for name in folders:
        write_people(tmp_path / name, crowd(2, 2))
    (tmp_path / "lfw.bin").touch()
    (tmp_path / "._train.rec").touch()
    parts = find_splits(tmp_path)
    assert parts == (tmp_path / train, validation and tmp_path / validation)
    assert {len(find_images(part)) for part in parts if part} == {4}


def test_an_idx_is_found_in_any_letter_case(tmp_path):
    write(tmp_path / "Set.rec", im2rec([0, 1])).with_suffix(".idx").unlink()
    (tmp_path / "SET.IDX").write_text("5\t0\n8\t48\n")
    assert find_images(tmp_path).keys.tolist() == [5, 8]


def test_another_programs_rec_beside_class_folders_is_a_stray_file(tmp_path):
    (write_people(tmp_path, crowd(2, 2)) / "notes.rec").write_text("Name: Ada")
    assert find_splits(tmp_path) == (tmp_path, None)
    assert find_images(tmp_path).class_names == ["p000", "p001"]


def test_several_files_or_one_class_are_refused(tmp_path):
    rec = write(tmp_path / "a.rec", im2rec([3, 3]))
    with pytest.raises(UserError, match=r"a\.rec holds only one class \(3\).\nWrite it again"):
        require_classes(find_images(rec), rec)
    write(tmp_path / "b.rec", im2rec([0, 1]))
    with pytest.raises(UserError, match=r"several .* a\.rec and b\.rec"):
        find_splits(tmp_path)


@pytest.mark.parametrize(
    ("images", "training"),
    [
        (["al/1.png", "bo/video/1.png"], "."),
        (["train/al/1.png"], "train"),
        (["imgs/0/1.png", "imgs/1/1.png", "val/al/1.png"], "train.rec"),
    ],
)
def test_a_set_of_folders_is_not_displaced_by_records(images, training, tmp_path, caplog):
    write(tmp_path / "train.rec", im2rec([0, 1]))
    for name in images:
        write_image(tmp_path / name)
    assert find_splits(tmp_path)[0] == tmp_path / training
    assert ("For its records instead" in caplog.text) == (training != "train.rec")
    assert find_images(tmp_path / training).class_names[0] == ("0" if training == "train.rec" else "al")
