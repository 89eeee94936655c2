import errno
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image
from torchvision.datasets import VOCDetection

from fulgurite.data.images.decode import decode_upright
from fulgurite.recipes.config.planning import plan
from fulgurite.recipes.data.sources.listing import files_below
from fulgurite.recipes.wsddn.annotations.collection import read_collection
from fulgurite.recipes.wsddn.results import labelled_sets
from fulgurite.recipes.wsddn.results.formats.images import copy_image, copy_names

from .records import detections, photo, saved_photo

NAMES = ["no", "a: <b> & 'é' #🦝", "007"]
BOXES = [[3.25, 5, 33, 25], [0, 30, 90, 60], [40, 10, 50, 20]]
FOUND = detections(*((label, 0.5, box) for label, box in enumerate(BOXES)))
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6


def write(folder, results, names=NAMES):
    photos = [each for each, _ in results]
    sets = labelled_sets.LabelledSets(folder, ["yolo", "voc"], photos, names, {"model_labelled": True})
    sets.add(results, 1)


def stems(folder):
    return sorted(path.stem for path in folder.rglob("*.*"))


@pytest.fixture
def out(tmp_path):
    names = ["cats/1.jpg", "dogs/1.jpg", "dogs/1.png", "images/é, 2 -1.JPG", "# 3.bmp"]
    photos = [saved_photo(tmp_path / "in", name, (60, 90 + n)) for n, name in enumerate(names)]
    write(tmp_path / "draft", [(each, FOUND) for each in photos[:4]] + [(photos[4], detections())])
    return (tmp_path / "draft").rename(tmp_path / "out")


def test_yolo_has_the_names_as_text_and_a_label_file_beside_each_image(out):
    text = (out / "yolo/data.yaml").read_text(encoding="utf-8")
    expected = {"train": "images/train", "val": "images/val", "nc": 3, "names": dict(enumerate(NAMES))}
    assert yaml.safe_load(text) == expected and text.startswith("# Model-labelled")
    for split, count in (("train", 4), ("val", 1)):
        assert stems(out / "yolo/images" / split) == stems(out / "yolo/labels" / split)
        assert len(stems(out / "yolo/images" / split)) == count
    rows = np.loadtxt(out / "yolo/labels/train/cats__1.txt") * [1, 90, 60, 90, 60]
    assert np.allclose(rows[:2], [[0, 18.125, 15, 29.75, 20], [1, 45, 45, 90, 30]], atol=1e-4)
    assert (out / "yolo/labels/train/_ 3.txt").read_bytes() == b""
    assert json.loads((out / "yolo/model-labelled.json").read_bytes()) == {
        "version": 1,
        "model_labelled": True,
    }


def test_torchvision_reads_the_voc_set(out):
    splits = {split: VOCDetection(out / "voc", image_set=split) for split in ("train", "val", "trainval")}
    assert [[image.width for image, _ in each] for each in splits.values()] == [
        [90, 92, 93, 94],
        [91],
        [94, 90, 91, 92, 93],
    ]
    annotation = splits["train"][0][1]["annotation"]
    assert [each["name"] for each in annotation["object"]] == NAMES
    assert annotation["object"][0]["bndbox"] == {"xmin": "4", "ymin": "6", "xmax": "33", "ymax": "25"}
    assert "Model-labelled" in annotation["source"]["database"]


@pytest.mark.parametrize("name", ["voc"])
def test_we_read_them_back(out, name):
    read = read_collection(plan("train", ["recipe=wsddn", f"data.root={out / name}"]).config["data"], 0)
    assert (len(read.train), len(read.val), read.skipped) == (4, 1, [])
    for each in read.train + read.val:
        expected = 0 if each.size[1] == 94 else 3
        assert [read.class_names[label] for label in each.truth.labels] == NAMES[:expected]
        assert np.allclose(each.truth.boxes, np.array(BOXES)[:expected], atol=0.5)


def test_beside_their_detections_they_are_no_data_but_a_users_own_folder_is(out):
    assert len([name for name in files_below(out / "voc") if name.endswith(".jpg")]) == 5
    for name in ("detections.json", "detections.csv"):
        (out / name).touch()
    assert files_below(out) == []
    (out / "yolo/model-labelled.json").unlink()
    assert "yolo/data.yaml" in files_below(out)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a/1.jpg a/2.PNG b/3.tif", "1.jpg 2.PNG 3.jpg"),
        ("a/1.jpg b/1.png b/2.jpg", "a__1.jpg b__1.png 2.jpg"),
        ("a.jpg a.png A.JPG", "a.jpg a.png.png A.JPG.JPG"),
        ("a/1.jpg b/1.jpg a__1.jpg", "a__1.jpg b__1.jpg a__1-2.jpg"),
        ("../a/1.jpg 1.jpg .2.jpg x\\y\udce9.jpg", "a__1.jpg 1.jpg _2.jpg x_y_.jpg"),
        (f"{'d' * 240}/1.jpg 1.jpg", f"{'d' * 197}__1.jpg 1.jpg"),
    ],
)
def test_no_two_copies_share_a_stem(names, expected):
    photos = [replace(photo(path=Path("/in", name)), name=name) for name in names.split()]
    assert list(map(str, copy_names(photos).values())) == expected.split()


@pytest.mark.parametrize(
    ("name", "options", "is_as_it_is"),
    [
        ("a.jpg", {}, [True, False]),
        ("a.png", {"mode": "L"}, [False, True]),
        ("a.jpg", {"exif": TURNED}, [False, False]),
        ("a.png", {"exif": TURNED}, [False, False]),
        ("a.jpg", {"mode": "CMYK"}, [False, False]),
        ("a.png", {"transparency": (0, 0, 0)}, [False, False]),
        ("a.png", {"mode": "I;16"}, [False, False]),
        ("a.jpg", {"format": "webp"}, [False, False]),
    ],
)
def test_a_copy_looks_alike_with_and_without_exif_rotation_and_is_no_link(
    tmp_path, name, options, is_as_it_is
):
    original, copies = saved_photo(tmp_path, name, **options), [tmp_path / "b.jpg", tmp_path / "b.png"]
    copy_image(original, copies)
    expected = np.float32(decode_upright(original.path))
    for copy, kind, is_same in zip(copies, ("JPEG", "PNG"), is_as_it_is, strict=True):
        with Image.open(copy, formats=[kind]) as image:
            assert abs(np.asarray(image.convert("RGB")) - expected).mean() < 1
        assert abs(cv2.imread(str(copy)) - expected).mean() < 1
        assert (copy.read_bytes() == original.path.read_bytes()) == is_same and not copy.samefile(
            original.path
        )


def test_a_tenth_of_each_class_is_held_out_but_never_its_only_photo(tmp_path):
    photos = [saved_photo(tmp_path, f"{number:02}.jpg") for number in range(26)]
    found = [detections((number % 2, 0.5, BOXES[0])) for number in range(26)]
    found[2] = FOUND
    write(tmp_path, list(zip(photos, found, strict=True)))
    assert stems(tmp_path / "yolo/images/val") == ["03", "22", "23"]
    assert (tmp_path / "voc/ImageSets/Main/val.txt").read_text() == "03\n22\n23\n"


def test_odd_boxes_and_names_in_a_set_of_one_photo(tmp_path):
    found = detections((0, 0.5, [89.75, -4, 95, 0.25]), (0, 0.25, [90, 3, 90, 9]))
    write(tmp_path, [(saved_photo(tmp_path, "a.jpg"), found)], ["\x1b\udce9"])
    data = yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes())
    (only,) = VOCDetection(tmp_path / "voc")[0][1]["annotation"]["object"]
    assert data["val"] == "images/train" and data["names"][0] == only["name"] == r"\x1b\udce9"
    assert only["bndbox"] == {"xmin": "90", "ymin": "1", "xmax": "90", "ymax": "1"}


def test_a_lost_photo_and_a_full_disk_leave_whole_sets(tmp_path, monkeypatch, caplog):
    photos = [saved_photo(tmp_path, f"{name}.jpg") for name in "abcd"]
    photos[1].path.unlink()

    def copy(photo, paths):
        copy_image(photo, paths)
        if photo is photos[3]:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(labelled_sets, "copy_image", copy)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path, [(each, FOUND) for each in photos])
    for folder in ("yolo/images", "yolo/labels", "voc/JPEGImages", "voc/Annotations"):
        assert stems(tmp_path / folder) == ["a", "c"]
    assert (tmp_path / "voc/ImageSets/Main/trainval.txt").read_text() == "a\nc\n" and "b.jpg" in caplog.text


def test_a_disk_without_links_gets_a_set_and_a_cure(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    write(tmp_path, [(saved_photo(tmp_path, "a.jpg"), FOUND)])
    assert stems(tmp_path / "voc/Annotations") == ["a"] and "into its VOCdevkit/VOC2012" in caplog.text
