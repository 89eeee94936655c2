import random
import struct
import tracemalloc

import pytest

from fulgurite.data.images.decode import UnreadableImageError
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.errors import UserError

from .reference import MAGIC, found_in, framed, im2rec, images_in, insightface, payload, pgm, write

LABELS = [label for label in range(6) for _ in range(10)]

pytestmark = pytest.mark.filterwarnings("error")


def outcomes(files):
    """The readable images, as (class name, bytes), and the reason for each of the others by name."""
    images, faults = [], {}
    for index, label in enumerate(files.labels):
        try:
            images.append((files.class_names[label], files.encoded(index)))
        except UnreadableImageError as error:
            faults[files.name(index)] = str(error)
    return images, faults


def in_parts(key):
    return pgm(key) + MAGIC * (key % 3) + bytes(key % 5)


def offsets(rec):
    return [int(line.split()[1]) for line in rec.with_suffix(".idx").read_text().splitlines()]


@pytest.mark.parametrize("has_idx", [True, False])
def test_a_cut_anywhere_is_refused(tmp_path, has_idx):
    records = insightface([0, 0, 1, 1], lambda key: pgm(key) + MAGIC * (key % 3))
    rec = write(tmp_path / "train.rec", [records[4], *records[:4], *records[5:]])
    data, identities = rec.read_bytes(), offsets(rec)[5:]
    if not has_idx:
        rec.with_suffix(".idx").unlink()
    for size in range(len(data)):
        rec.write_bytes(data[:size])
        if not has_idx and size in identities:
            assert found_in(find_images(rec)) == images_in(records)  # no image is lost
            continue
        with pytest.raises(UserError, match=r"train\.rec is (truncated|empty)"):
            find_images(rec)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        (lambda lines: lines[:40], "lacks the record at byte"),
        (lambda lines: lines[:-1], "lacks the record at byte"),
        (lambda lines: lines[1:], "lacks the first record"),
        (lambda lines: [*lines, lines[5]], "no further record can start"),
        (lambda lines: [*lines[:-1], "3\t" + lines[-1].split()[1]], "key 3 twice"),
        (lambda lines: [f"{key}\t{40 * key}" for key in range(60)], "it is stale"),
        (lambda lines: [f"{key}\t{400 * key}" for key in range(60)], "it is stale|lacks the record"),
        (lambda lines: [*lines, "99"], "each line must be"),
        (lambda lines: [*lines, f"99\t{2**70}"], "each line must be"),
        (lambda lines: [*lines, "-1\t-48"], "from 0 up"),
        (lambda lines: [], "must have lines"),
        (lambda lines: lines * 5000, "lists more than"),
    ],
)
def test_a_stale_idx_is_refused_and_the_cure_works(tmp_path, any_size, change, evidence):
    records = im2rec(LABELS)
    idx = write(tmp_path / "train.rec", records).with_suffix(".idx")
    idx.write_text("\n".join(change(idx.read_text().splitlines())))
    with pytest.raises(
        UserError, match=rf"train\.idx does not fit train\.rec: .*({evidence}).*\n.*remove it"
    ):
        find_images(tmp_path)
    idx.unlink()
    assert found_in(find_images(tmp_path)) == images_in(records)


@pytest.mark.parametrize("has_idx", [True, False])
def test_a_download_with_a_hole_is_refused(tmp_path, any_size, has_idx):
    rec = write(tmp_path / "train.rec", insightface(LABELS))
    data = rec.read_bytes()
    rec.write_bytes(data[:500] + bytes(1500) + data[2000:])
    if not has_idx:
        rec.with_suffix(".idx").unlink()
    with pytest.raises(UserError, match="over 1% of the records are damaged"):
        find_images(rec)


@pytest.mark.parametrize("label", [2.5, -1, float("nan"), float("inf"), 2.0**25])
def test_a_label_that_is_no_class_is_named(tmp_path, any_size, label):
    files = find_images(write(tmp_path / "one.rec", im2rec([*LABELS, label])))
    reason = f"its label, {label:.9g}, is not a whole number from 0 to 16,777,216"
    assert outcomes(files) == (images_in(im2rec(LABELS)), {"one.rec, record 60": reason})
    assert files.class_names == list("012345")
    with pytest.raises(UserError, match=f"many.rec, record 2: {reason}"):
        find_images(write(tmp_path / "many.rec", im2rec([0, 1, *[label] * 9])))


@pytest.mark.slow
@pytest.mark.parametrize("key", range(11, 21))
def test_a_stray_label_within_an_identity_is_reported(tmp_path, any_size, caplog, key):
    records = insightface(LABELS)
    records[key - 1] = (key, [4, 1], pgm(key))
    rec = write(tmp_path / "train.rec", records)
    for _ in range(2):  # the second time, a large file's index may come from the cache
        caplog.clear()
        _, faults = outcomes(find_images(rec))
        skipped = faults == {f"train.rec, record {key}": "its label is 4, but its identity's is 1"}
        assert skipped != ("the label changes within an identity" in caplog.text)


def test_a_wrong_count_in_record_0_is_only_reported(tmp_path, any_size, caplog):
    records = insightface(LABELS)
    records[60] = (0, [500, 506], b"")
    assert found_in(find_images(write(tmp_path / "train.rec", records))) == images_in(records)
    assert "record 0 counts 499 images" in caplog.text


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("3,1,4", None),
        ("\ufeff8, 1, 4\r\n", None),  # the highest label and one
        ("5,1,4", "says 5 classes, but train.rec has 3, labelled 1 to 7"),
        ("3,4,1", "says 4×1 pixels, but train.rec, record 0 has 1×4"),
        ("three", "is not classes,height,width"),
    ],
)
def test_the_records_overrule_property(tmp_path, caplog, text, warning):
    write(tmp_path / "train.rec", im2rec([1, 2, 7]))
    (tmp_path / "Property").write_text(text, encoding="utf-8")
    assert len(find_images(write(tmp_path / "val.rec", im2rec([1, 2])))) == 2
    assert find_images(tmp_path).class_names == ["1", "2", "7"]
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize("field", [4, 8], ids=["length", "count"])
def test_no_length_field_sizes_an_allocation(tmp_path, field):
    rec = write(tmp_path / "train.rec", im2rec(LABELS))
    data = bytearray(rec.read_bytes())
    struct.pack_into("<I", data, offsets(rec)[7] + field, 2**29 - 1)
    rec.write_bytes(data)
    tracemalloc.start()
    images, faults = outcomes(find_images(rec))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(images), list(faults)) == (59, ["train.rec, record 7"])
    assert peak < 2**21


@pytest.mark.parametrize("layout", [im2rec, insightface])
@pytest.mark.parametrize("has_idx", [True, False])
def test_random_damage_loses_nothing_in_silence(tmp_path, any_size, caplog, layout, has_idx):
    """There is no checksum, so only a record whose own bytes were hit may come out changed."""
    records = layout(LABELS, in_parts)
    ends = [0]
    for record in records:
        ends.append(ends[-1] + len(framed(payload(*record))))
    opened = 0
    for seed in range(120):
        rng, rec = random.Random(seed), write(tmp_path / str(seed) / "train.rec", records)
        victim = rec.with_suffix(".idx") if has_idx and seed % 3 == 0 else rec
        data = bytearray(victim.read_bytes())
        start, count = rng.randrange(len(data)), rng.choice([1, 1, 4, 30])
        noise = rng.choice([rng.randbytes(count), bytes(count), b"7" * count, MAGIC * count])[:count]
        data[start : start + count] = rng.choice([noise] * 6 + [b"", noise * 2])
        victim.write_bytes(data)
        if not has_idx:
            rec.with_suffix(".idx").unlink()
        caplog.clear()
        try:
            images, faults = outcomes(find_images(rec))
        except UserError as error:
            assert "train.rec" in str(error)
            continue
        opened += 1
        spans = zip(records, ends, ends[1:], strict=False)
        hit = images_in(record for record, a, b in spans if victim == rec and a < start + count and start < b)
        assert len(set(images) - set(images_in(records))) <= len(hit), seed
        assert set(images_in(records)) - set(images) <= set(hit) or faults or caplog.text, seed
        assert len(images) >= len(LABELS) or faults or caplog.text, seed
    assert opened > 40
