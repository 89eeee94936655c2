import errno
import json
from urllib.parse import parse_qs, urlparse
from xml.etree import ElementTree

import pytest

from fulgurite.recipes.data.sources.listing import files_below
from fulgurite.recipes.wsddn.results import review
from fulgurite.recipes.wsddn.results.review import write_review

from ...running import contents
from .records import detections, saved_photo

NAMES = ['<"cat"> & é', "$5 note", "eel"]
FOUND = detections((1, 0.75, [9, 15, 45, 60]), (0, 0.5, [0, 0, 22.5, 6]))


@pytest.fixture
def chosen(tmp_path):
    photos = [saved_photo(tmp_path / "in", name) for name in ("dogs/1.jpg", "cats/1.jpg", "cats/a+b & é.png")]
    return list(zip(photos, (FOUND, detections(), FOUND), strict=True))


@pytest.fixture
def folder(tmp_path, chosen):
    return write_review(tmp_path / "run/review", chosen, NAMES)


def images(folder):
    return sorted(path.name for path in (folder / "images").iterdir())


def test_label_studio_gets_tasks_in_order_that_fit_its_config(folder, chosen):
    tasks = json.loads((folder / "label-studio-tasks.json").read_bytes())
    files = [parse_qs(urlparse(task["data"]["image"]).query)["d"][0] for task in tasks]
    assert files == ["images/dogs__1.jpg", "images/cats__1.jpg", "images/a+b & é.png"]
    assert [(folder / file).read_bytes() for file in files] == [each.path.read_bytes() for each, _ in chosen]
    first, none, _ = (task["predictions"][0] for task in tasks)
    region, box = first["result"][0], {"x": 10, "y": 25, "width": 40, "height": 75, "rotation": 0}
    assert region["value"] == box | {"rectanglelabels": ["$5 note"]} and none["result"] == []
    assert (region["original_width"], region["original_height"]) == (90, 60)
    assert "model-labelled" in first["model_version"]
    image, labels = ElementTree.parse(folder / "label-studio-config.xml").getroot()
    assert region["from_name"] == labels.get("name")
    assert region["to_name"] == labels.get("toName") == image.get("name") and image.get("value") == "$image"
    assert [label.get("alias", label.get("value")) for label in labels] == NAMES
    assert not any("$" in label.get("value") for label in labels)


def test_cvat_gets_its_images_in_its_own_order_and_the_labels(folder):
    root = ElementTree.parse(folder / "cvat-boxes.xml").getroot()
    assert [(int(each.get("id")), each.get("name")) for each in root.iter("image")] == [
        *enumerate(images(folder))
    ]
    boxes = [[box.get(key) for key in ("label", "xtl", "ytl", "xbr", "ybr")] for box in root.find("image")]
    assert boxes == [[NAMES[1], "9.0", "15.0", "45.0", "60.0"], [NAMES[0], "0.0", "0.0", "22.5", "6.0"]]
    labels = json.loads((folder / "cvat-labels.json").read_bytes())
    assert labels == [{"name": name, "type": "rectangle", "attributes": []} for name in NAMES]
    assert [name.text for name in root.findall("meta/task/labels/label/name")] == NAMES


def test_a_name_is_bare_only_if_no_training_photo_shares_it(folder, chosen):
    write_review(folder, chosen[1:], NAMES, [each for each, _ in chosen])
    assert images(folder) == ["a+b & é.png", "cats__1.jpg"]


def test_an_earlier_one_is_replaced_and_a_lost_photo_is_left_out(folder, chosen, caplog):
    (folder / "images/.DS_Store").touch()
    chosen[2][0].path.unlink()
    assert write_review(folder, chosen[1:], NAMES) == folder and list(folder.parent.iterdir()) == [folder]
    assert images(folder) == ["1.jpg"] and "é.png is left out" in caplog.text


@pytest.mark.parametrize(
    "name", ["export.json", "cvat-boxes.xml", "images/cats__1.jpg", "model-labelled.json"]
)
def test_one_that_the_user_has_changed_stays(folder, chosen, name, caplog):
    (folder / name).write_text("mine")
    before = contents(folder)
    for _ in range(2):
        assert write_review(folder, chosen[:1], NAMES) == folder.with_name("review-2")
    assert contents(folder) == before and images(folder.with_name("review-2")) == ["1.jpg"]
    assert "review-2" in caplog.text


def test_a_failure_leaves_the_earlier_one(folder, chosen, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(folder.parent)
    monkeypatch.setattr(review.cvat, "labels", fail)
    with pytest.raises(OSError, match="No space"):
        write_review(folder, chosen[:1], NAMES)
    assert contents(folder.parent) == before


def test_in_a_run_it_is_no_data(folder):
    for name in ("config.yaml", "metrics.json"):
        (folder.parent / name).touch()
    assert files_below(folder.parent) == []
