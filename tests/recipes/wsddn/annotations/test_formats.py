import json

import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.system.output_folder import CONFIG, HISTORY, METRICS, PICTURES, TABLES

from ...data.folders import write_lfs_pointer
from .sets import (
    CLASSES,
    TRAIN,
    VAL,
    coco,
    expected,
    herd,
    names,
    read,
    tags,
    write,
    write_beside,
    write_coco,
    write_csv,
    write_images,
    write_voc,
)

LAYOUTS = {
    "voc": lambda r, s, p: write_voc(r, **{s: p}),
    "devkit": lambda r, s, p: write_voc(r / "VOCdevkit" / "VOC2007", **{s: p}),
    "xml beside": lambda r, s, p: write_beside(r / s, p),
    "coco": lambda r, s, p: (
        write_coco(r / "annotations" / f"instances_{s}2017.json", r / f"{s}2017", p),
        write(r / "annotations" / f"captions_{s}2017.json", '{"annotations": []}'),
    ),
    "coco in images": lambda r, s, p: write_coco(r / f"{s}.json", r / "images" / s, p),
    "roboflow": lambda r, s, p: write_coco(
        (f := r / s.replace("val", "valid")) / "_annotations.coco.json", f, p
    ),
    "unpacked": lambda r, s, p: write_coco(r / "set" / s / "_annotations.coco.json", r / "set" / s, p),
    "csv": lambda r, s, p: write_csv(r / f"{s}_labels.csv", r / "Images", p),
    "csv, images anywhere": lambda r, s, p: write_csv(r / f"{s}.csv", r / "card 1" / "DCIM", p),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_set(layout, tmp_path):
    root = tmp_path / "Bilder, ü [1]"
    LAYOUTS[layout](root, "train", TRAIN)
    LAYOUTS[layout](root, "val", VAL)
    found = read(root)
    assert (found.class_names, found.problems) == (CLASSES, [])
    assert (tags(found, found.train), tags(found, found.val)) == (expected(TRAIN), expected(VAL))
    assert {photo.size for photo in found.train} == {(23, 41)}
    boxes = [photo.truth and photo.truth.boxes.tolist() for photo in found.val]
    assert boxes == ([None, None] if "csv" in layout else [[[3, 2, 21, 17]], []])
    found.save(tmp_path)
    assert not (tmp_path / "split.json").exists()


@pytest.mark.parametrize(
    "form",
    [
        lambda f: write_voc(f, test=VAL),
        lambda f: write_voc(f, train=TRAIN, mine=VAL) / "ImageSets" / "Main" / "mine.txt",
        lambda f: write_beside(f, VAL),
        lambda f: write_coco(f / "x.json", f, VAL),
        lambda f: write_csv(f / "x.csv", f, VAL).parent,
        lambda f: write_images(f, ["Dog/e", "Empty/f"]),
    ],
)
def test_val_root_may_be_any_form(form, tmp_path):
    found = read(write_beside(tmp_path / "a", TRAIN), val_root=form(tmp_path / "b"))
    assert (len(found.train), tags(found, found.val)) == (4, expected(VAL))


@pytest.mark.parametrize(
    ("lists", "data", "train", "val"),
    [
        ("train val trainval", {}, "abcd", "ef"),
        ("train val trainval test", {}, "abcdef", "g"),
        ("train val trainval test", {"train_split": "train", "val_split": "val"}, "abcd", "ef"),
        ("train val trainval test", {"val_split": "val"}, "abcd", "ef"),
        ("train val trainval withheld", {}, "abcd", "ef"),
        ("train test", {"limit": 1}, "a", "g"),
    ],
)
def test_voc_splits(lists, data, train, val, tmp_path):
    splits = {"train": TRAIN, "val": VAL, "trainval": TRAIN | VAL, "test": {"g": [("cat", None)]}}
    write_voc(tmp_path, **{name: splits[name] for name in lists.split() if name in splits})
    if "withheld" in lists:
        write(tmp_path / "ImageSets" / "Main" / "test.txt", "x\ny")
    found = read(tmp_path, **data)
    assert found.class_names == CLASSES
    assert ["".join(photo.id for photo in part) for part in (found.train, found.val)] == [train, val]


def test_a_class_called_train_is_no_split(tmp_path):
    write_images(tmp_path, [f"{tag}/cam{i}/x" for tag in ("bus", "train") for i in range(5)])
    found = read(tmp_path, group_by="folder", limit=2, train_split="train", val_split="val")
    assert found.class_names == ["bus", "train"]
    assert [photo.tags for photo in found.train] == [photo.tags for photo in found.val] == [(0,), (1,)]
    cameras = [photo.path.parent.name for photo in found.val + found.train]
    assert cameras[0] == cameras[1] != cameras[2]


def test_photos_of_two_splits_never_share_a_name(tmp_path):
    found = read(write_images(tmp_path, ["train/cat/1", "train/empty/1", "val/cat/1"]))
    assert [photo.id for photo in found.train + found.val] == names(found.train + found.val)
    assert names(found.train + found.val) == ["train/cat/1.jpg", "train/empty/1.jpg", "val/cat/1.jpg"]


def test_a_test_set_without_tags_is_passed_over(tmp_path, caplog):
    write_csv(tmp_path / "train.csv", tmp_path / "train", herd(20))
    write_images(tmp_path / "test", "x")
    write(tmp_path / "test.csv", "file\nx.jpg")
    assert len(read(tmp_path).val) == 4
    assert "has no tags" in caplog.text


def test_data_images_finds_what_is_elsewhere(tmp_path):
    file = write_csv(tmp_path / "a" / "tags.csv", tmp_path / "b", herd(8))
    with pytest.raises(UserError, match=r"tags.csv names, such as 'p000.jpg'.*\n.*data\.images"):
        read(file, command="check")
    assert read(file, images=tmp_path / "b").val[0].path.parent == tmp_path / "b"


@pytest.mark.parametrize(
    ("make", "data", "words"),
    [
        (lambda r: write_images(r, "ab"), {}, "images without tags"),
        (lambda r: write_images(r, ["images/a", "masks/a"]), {}, "images without tags"),
        (lambda r: write_images(r, ["train/a", "val/a"]), {}, "images without tags"),
        (lambda r: [write_voc(r / year, train=TRAIN) for year in ("07", "12")], {}, "several VOC sets"),
        (lambda r: [write_csv(r / f"{n}.csv", r, TRAIN) for n in "xy"], {}, "'x.csv', 'y.csv'"),
        (lambda r: [write_coco(r / f"train{n}.json", r, TRAIN) for n in "12"], {}, "with data.train_split"),
        (lambda r: write_voc(r, train=TRAIN), {"train_split": "trian"}, "Did you mean train"),
        (lambda r: write_voc(r, test=TRAIN), {}, "no split to train on"),
        (lambda r: write_images(r, ["empty/a"]), {}, "No photo in .* has a class"),
        (lambda r: write_images(r, ["cat/a", "train/a", "x/a"]), {}, "can be held out"),
        (lambda r: write(r / "train" / "_annotations.coco.json", ""), {}, "line 1, column 1"),
    ],
)
def test_what_cannot_be_read_names_its_cause(make, data, words, tmp_path):
    make(tmp_path)
    with pytest.raises(UserError, match=words):
        read(tmp_path, **data)


def write_tagged(folder, form):
    if form == "csv":
        write_csv(folder / "tags.csv", folder / "images", herd(8))
    else:
        write_images(folder, [f"{name}/{i}" for name in ("cat", "dog") for i in range(4)])
    return read(folder)


@pytest.mark.parametrize("form", ["csv", "folders"])
@pytest.mark.parametrize("output_dir", [".", "found"])
def test_predictions_among_the_photos_are_not_a_part_of_the_set(tmp_path, form, output_dir):
    before, folder = write_tagged(tmp_path, form), tmp_path / output_dir
    write_coco(folder / "detections.json", folder / "drawn", TRAIN)
    write(folder / "detections.csv", "file,class,score\na.jpg,cat,0.5")
    after = read(tmp_path)
    assert (after.class_names, names(after.train)) == (["cat", "dog"], names(before.train))


@pytest.mark.parametrize("form", ["csv", "folders"])
def test_another_detectors_boxes_beside_the_tags_are_not_the_annotations(tmp_path, form):
    before = write_tagged(tmp_path, form)
    boxes = write(tmp_path / "boxes.json", json.dumps(coco(TRAIN)))
    after = read(tmp_path, proposals=boxes)
    assert (after.class_names, names(after.train)) == (["cat", "dog"], names(before.train))


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_annotations_that_git_lfs_has_not_fetched_say_so(layout, split, tmp_path):
    other, photos = ("val", VAL) if split == "train" else ("train", TRAIN)
    LAYOUTS[layout](tmp_path, other, photos)
    fetched = set(tmp_path.rglob("*"))
    LAYOUTS[layout](tmp_path, split, TRAIN if split == "train" else VAL)
    for file in set(tmp_path.rglob("*")) - fetched:
        if file.suffix in (".json", ".csv", ".xml"):
            write_lfs_pointer(file)
    with pytest.raises(UserError, match="git lfs pull"):
        read(tmp_path)


def test_folders_do_not_stand_in_for_an_unfetched_table(tmp_path):
    write_tagged(tmp_path, "folders")
    write_lfs_pointer(tmp_path / "tags.csv")
    with pytest.raises(UserError, match=r"tags\.csv: it is a Git LFS pointer"):
        read(tmp_path)


@pytest.mark.parametrize("form", ["csv", "folders"])
@pytest.mark.parametrize("output_dir", [".", "runs/first", "val", "cat/run"])
def test_a_run_among_the_photos_is_not_a_part_of_the_set(tmp_path, form, output_dir):
    before, folder = write_tagged(tmp_path, form), tmp_path / output_dir
    for name in (CONFIG, HISTORY, METRICS, f"{TABLES}/classes.csv"):
        write(folder / name, "name,photos\ncat,4")
    (write_images(folder / PICTURES, "x") / "x.jpg").rename(folder / PICTURES / "detections.png")
    after = read(tmp_path)
    assert after.class_names == ["cat", "dog"]
    assert (names(after.train), names(after.val)) == (names(before.train), names(before.val))
