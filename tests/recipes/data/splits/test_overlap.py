import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.classify.data import ClassifyData
from fulgurite.recipes.data.sources.files import ImageFiles
from fulgurite.recipes.data.splits import digests
from fulgurite.recipes.data.splits.holdout import Holdout
from fulgurite.recipes.data.splits.overlap import HashedImages, Overlap
from fulgurite.recipes.data.splits.trained_on import TrainedOn
from fulgurite.recipes.errors import UserError

from ..folders import crowd, write_people

IMAGES = st.lists(st.tuples(st.integers(1, 25), st.sampled_from("abcdefgh")), min_size=1, max_size=30)


def contents(images):
    """Of ``(digest, class)`` pairs."""
    files = ImageFiles("set", ((f"{place}.png", name) for place, (_, name) in enumerate(images)))
    return HashedImages(files, np.array([value for value, _ in images]))


@given(IMAGES, IMAGES, st.sets(st.integers(1, 25), max_size=4), st.booleans())
def test_no_counted_image_is_or_was_trained_on(train, val, before, by_identity):
    overlap = Overlap(TrainedOn(np.array(sorted(before), np.int64)), 0)
    overlap.train, val = contents(train), contents(val)
    counted, apart = overlap.separate(val, "val", by_identity=by_identity)
    left = overlap.train
    assert set(val.digests[counted]).isdisjoint({*left.digests, *before})
    assert (counted | apart).any() and not (counted & apart).any()
    assert set(overlap.after_training().images) >= {*left.digests, *before}
    if by_identity:
        assert set(val.select(counted).files.class_names).isdisjoint(left.files.class_names)
    else:
        assert left.files.class_names == sorted({name for _, name in train})


@pytest.mark.parametrize(("sizes", "left"), [((40, 10), (38, 10)), ((10, 40), (10, 38))])
def test_the_side_that_loses_less_gives_way(sizes, left, caplog):
    overlap = Overlap(TrainedOn(), 0)
    overlap.train = contents([(1 + image, "a") for image in range(sizes[0])])
    counted, apart = overlap.separate(contents([(sizes[0] - 1 + i, "a") for i in range(sizes[1])]), "val")
    assert (len(overlap.train.files), counted.sum(), apart.sum()) == (*left, 0)
    assert "2 of 40 images" in caplog.text


def test_a_placeholder_under_many_identities_links_none_of_them():
    overlap = Overlap(TrainedOn(), 0)
    overlap.train = contents(
        [(value, name) for i, name in enumerate("abcdef") for value in (99, 1 + i, 11 + i)]
    )
    counted, _ = overlap.separate(contents([(99, "x"), (50, "x"), (51, "y")]), "val", by_identity=True)
    assert counted.all() and overlap.train.files.class_names == list("abcdef")
    assert len(overlap.train.files) == 12


@pytest.mark.parametrize(
    ("train", "val", "is_same"),
    [("0123456", "012", False), ("0123456", "35", True), ("123", "123", True), ("abcdefg", "AB", True)],
)
def test_a_name_means_one_person_unless_the_labels_are_counted_afresh(train, val, is_same):
    overlap = Overlap(TrainedOn(), 0)
    overlap.train = contents(list(enumerate(train, 1)))
    counted, _ = overlap.separate(contents(list(enumerate(val, 50))), "val", by_identity=True)
    assert (len(overlap.train.files) < len(train) or not counted.any()) == is_same


def test_the_record_takes_eight_bytes_an_image_and_names_a_later_version(tmp_path):
    record = TrainedOn().extended(np.arange(1, 10_001), ["Ann_Lee", "17"], np.array([-5]), False)
    torch.save(record.state(), file := tmp_path / "record.pt")
    assert file.stat().st_size < 8 * 10_000 + 4_000
    again = TrainedOn.from_state(torch.load(file, weights_only=True), file)
    assert (len(again.images), len(again.people), again.held_out.tolist()) == (10_000, 1, [-5])
    with pytest.raises(UserError, match="Upgrade"):
        TrainedOn.from_state(record.state() | {"version": 2}, file)
    with pytest.raises(UserError, match="damaged"):
        TrainedOn.from_state(record.state() | {"images": [1]}, file)


def found(root, training=True, **settings):
    data = ClassifyData(
        root=str(root), image_size=(4, 2), fit="crop", batch_size=4, num_workers=0, **settings
    )
    data.find(training)
    data.read(training)
    return data


def colours(images):
    return [tuple(pixel) for pixel in images.pixels[:, 0, 0].tolist()]


def checkpoint_of(data, tmp_path):
    record, values = data.overlap.after_training(), {"data.root": data.root}
    return Checkpoint(tmp_path / "copy.ckpt", "classify", data.class_names, {}, values, {}, trained_on=record)


def test_copies_are_held_out_once_and_never_trained_on(tmp_path):
    for file in list(write_people(tmp_path, crowd(3, 10)).glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} - Copy"))
    data = found(tmp_path)
    assert len(data.val_set) == len(set(colours(data.val_set))) == 6
    assert len(data.train_set) == 48 and set(colours(data.train_set)).isdisjoint(colours(data.val_set))


def test_a_photo_in_two_classes_is_not_held_out(tmp_path):
    for file in list(write_people(tmp_path, crowd(2, 10)).glob("p000/*"))[:8]:
        shutil.copy(file, tmp_path / "p001")
    data = found(tmp_path)
    assert len(data.train_set) + len(data.val_set) == 28
    assert set(colours(data.train_set)).isdisjoint(colours(data.val_set))


@pytest.mark.parametrize("most", [1000, 6])
def test_a_list_inside_the_root_is_not_trained_on_however_large_the_set(most, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MAX_DIGESTS", most)
    root = write_people(tmp_path / "set", crowd(3, 10))
    (root / "val.txt").write_text("".join(f"{name}/{name}_0009.png {name}\n" for name in crowd(3, 1)))
    data = found(root, val_root=str(root / "val.txt"))
    assert (len(data.train_set), len(data.val_set), data.val_trained_on.any()) == (27, 3, False)
    assert len(data.overlap.after_training().images) == min(27, most)

    moved = root.rename(tmp_path / "moved")
    whole = found(moved, False, checkpoint=checkpoint_of(data, tmp_path))
    assert whole.val_trained_on.sum() >= 27


def test_the_hold_out_is_found_again_under_other_names(tmp_path):
    first = found(root := write_people(tmp_path / "set", crowd(3, 10)))
    for number, file in enumerate(sorted(root.glob("*/*"), reverse=True)):
        file.rename(file.with_stem(str(number)))
    moved = root.rename(tmp_path / "moved")
    for training in (True, False):
        again = found(moved, training, seed=9, checkpoint=checkpoint_of(first, tmp_path))
        assert sorted(colours(again.val_set)) == sorted(colours(first.val_set))


@pytest.mark.parametrize("name", ["val", "check", "sets/ours"])
def test_a_validation_folder_among_the_classes_is_no_class(name, tmp_path):
    write_people(write_people(tmp_path, crowd(3, 8)) / name, crowd(3, 2))
    data = found(tmp_path, val_root=str(tmp_path / name))
    assert data.class_names == list(crowd(3, 1))
    assert (len(data.train_set), len(data.val_set), data.val_trained_on.any()) == (24, 6, False)


def test_a_set_that_shares_a_few_images_with_the_run_is_measured_on_all_its_others(tmp_path):
    first = found(root := write_people(tmp_path / "set", crowd(2, 20)))
    other = write_people(tmp_path / "other", crowd(2, 15))
    trained = next(file for file in root.glob("p000/*") if f"p000/{file.name}" not in first.val_names)
    shutil.copy(trained, other / "p000/trained.png")
    shutil.copy(root / first.val_names[0], other / "p000/held.png")
    assert len(found(other, False, checkpoint=checkpoint_of(first, tmp_path)).val_set) == 31


def test_an_older_copy_of_the_training_set_does_not_empty_it(tmp_path):
    older = shutil.copytree(root := write_people(tmp_path / "set", crowd(2, 20)), tmp_path / "older")
    for file in older.glob("*/*_0001.png"):
        file.unlink()
    data = found(root, val_root=str(older))
    assert len(data.train_set) == 40 and data.val_trained_on.all()


def test_a_run_without_a_record_trained_on_every_split_of_its_list(tmp_path):
    files = sorted(write_people(tmp_path, crowd(2, 5)).glob("*/*"))
    rows = [f"{file},{file.parent.name},{file.stem[-1] in '12'}" for file in files]
    (root := tmp_path / "list.csv").write_text("\n".join(["path,label,is_valid", *rows]))
    Holdout([str(files[0])], "").save(tmp_path)
    values = {"data.root": str(root)}
    old = Checkpoint(tmp_path / "checkpoints/last.ckpt", "classify", list(crowd(2, 1)), {}, values, {})
    data = found(root, False, checkpoint=old)
    assert np.array(data.val_names)[~data.val_trained_on].tolist() == [str(files[0])]
