import json
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from fulgurite.recipes.wsddn.proposals import source

from ..inspection.test_dataset_report import check, cut_short
from ..running import refusal

NAMES = [f"{number}.jpg" for number in range(60)]


@pytest.fixture
def photos(cwd):
    """A COCO set of 60 photos with a box each; a third of the boxes are in the top left corner."""
    (cwd / "set").mkdir()
    for name in NAMES:
        Image.new("RGB", (83, 61)).save(cwd / "set" / name, comment=name)  # no copies
    coco = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(NAMES)],
        "categories": [{"id": 4, "name": "cat"}, {"id": 9, "name": "dog"}],
        "annotations": [
            {"image_id": k, "category_id": (4, 9)[k % 2], "bbox": [40 if k % 3 else 0, 0, 30, 20]}
            for k in range(60)
        ],
    }
    (cwd / "set/annotations.json").write_text(json.dumps(coco))
    return cwd / "set"


@pytest.fixture(autouse=True)
def searched(monkeypatch):
    """The photos whose proposals were to be made. Those are at both places of a box."""
    asked = []

    def search(photos, *_):
        asked.extend(photos)
        return [np.float32([[0, 0, 30, 20], [40, 0, 70, 20]])] * len(photos), {}

    monkeypatch.setattr("fulgurite.recipes.wsddn.proposals.source.make_proposals", search)
    return asked


def test_the_recall_of_proposals_beside_the_data_and_a_second_check_there(photos, searched):
    np.savez(photos / "proposals.npz", **{name: [[0, 0, 29, 19]] for name in NAMES})
    expected = {"version": 1, "images": 60, "classes": 2, "problems": [], "proposal_recall": 1 / 3}
    for _ in range(2):
        assert check(photos, "recipe=wsddn", "data.root=set") == expected
    assert not searched


def test_a_file_beside_the_data_is_read_once(photos, cwd, monkeypatch):
    np.savez(photos / "proposals.npz", **{name: [[0, 0, 29, 19]] for name in NAMES})
    monkeypatch.setattr(source, "read_entries", read := Mock(wraps=source.read_entries))
    assert check(cwd, "recipe=wsddn", "data.root=set")["proposal_recall"] == 1 / 3
    assert read.call_count == 1


def test_without_proposals_a_sample_is_searched(photos, cwd, searched, capsys):
    assert check(cwd, "recipe=wsddn", "data.root=set")["proposal_recall"] == 1
    assert len(set(searched)) == 50 and "for a sample of 50 photos" in capsys.readouterr().out


def test_without_boxes_nothing_is_searched(photos, cwd, searched):
    rows = [f"{name},{('cat', 'dog', '')[number % 3]}" for number, name in enumerate(NAMES)]
    (photos / "tags.csv").write_text("\n".join(["file,tags", *rows]))
    record = check(cwd, "recipe=wsddn", "data.root=set/tags.csv")
    assert record == {"version": 1, "images": 60, "classes": 2, "problems": []} and not searched


def test_missing_and_cut_photos_and_refused_proposals_are_problems(photos, cwd):
    (photos / "7.jpg").unlink()
    cut_short(photos / "9.jpg")
    np.savez(cwd / "other.npz", stranger=[[0, 0, 29, 19]])
    record = check(cwd, "recipe=wsddn", "data.root=set", "data.proposals=other.npz")
    assert record["images"] == 58 and "proposal_recall" not in record
    for problem, words in zip(record["problems"], ("7.jpg", "9.jpg", "another data set"), strict=True):
        assert words in problem


@pytest.mark.parametrize(
    ("boxes", "words"), [([[0, 30, 29, 59]], "cover none of"), (np.zeros((0, 4)), "None of 60 photos has")]
)
def test_proposals_that_cover_no_box_fail(boxes, words, photos, cwd, capsys):
    np.savez(photos / "proposals.npz", **dict.fromkeys(NAMES, boxes))
    assert words in refusal(capsys, "check", "recipe=wsddn", "data.root=set", "output_dir=out")
    record = json.loads((cwd / "out/dataset.json").read_bytes())
    assert record["proposal_recall"] == 0 and words in record["problems"][-1]


@pytest.mark.parametrize("damage", [cut_short, lambda file: file.write_text("no picture")])
@pytest.mark.parametrize(
    ("lost", "words"),
    [("train/*", "can be read"), ("val/*", "can be read"), ("train/cat", "has a tag")],
)
def test_a_split_with_no_usable_photo_fails(lost, words, damage, cwd, capsys):
    for number, folder in enumerate(["train/cat", "train/empty", "val/cat", "val/empty"]):
        (cwd / "set" / folder).mkdir(parents=True)
        Image.new("RGB", (83 + number, 61)).save(cwd / "set" / folder / "a.jpg")
    for file in cwd.glob(f"set/{lost}/a.jpg"):
        damage(file)
    assert words in refusal(capsys, "check", "recipe=wsddn", "data.root=set")


def test_a_set_that_is_only_for_evaluation_passes_with_a_broken_photo(cwd):
    for number, name in enumerate(["cat/a.jpg", "dog/a.jpg", "dog/b.jpg"]):
        (cwd / "set/val" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (83 + number, 61)).save(cwd / "set/val" / name)
    (cwd / "set/val/dog/b.jpg").write_text("no picture")
    assert check(cwd, "recipe=wsddn", "data.root=set")["images"] == 2


def test_drawn_boxes_are_counted_and_none_fail(photos, cwd, capsys):
    rows = "file,class,x1,y1,x2,y2\n0.jpg,cat,0,0,30,20\n0.jpg,cat,9,9,30,20\ngone.jpg,cat,0,0,30,20"
    (cwd / "boxes.csv").write_text(rows)
    record = check(cwd, "recipe=wsddn", "data.root=set", "data.boxes=boxes.csv")
    assert (record["drawn_photos"], record["drawn_boxes"]) == (1, 2)
    assert "boxes.csv, line 4" in record["problems"][0] and "None is of 'dog'" in capsys.readouterr().out
    (cwd / "boxes.csv").write_text(rows.replace("0.jpg", "x.jpg"))
    assert "no usable box" in refusal(
        capsys, "check", "recipe=wsddn", "data.root=set", "data.boxes=boxes.csv"
    )


def test_the_built_in_scenes(cwd):
    record = check(cwd, "recipe=wsddn")
    assert record["problems"] == [] and record["images"] > record["classes"] > 1
    assert record["proposal_recall"] > 0.5
