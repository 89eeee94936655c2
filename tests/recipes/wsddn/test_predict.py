"""The command around a detector whose answers are given."""

import csv
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.errors import Stopped
from fulgurite.recipes.wsddn.results import writers

from ..running import contents, refusal
from .results.records import detections, photo

NAMES, SMALL, LARGE = ["cat", "=dog", "$\\eel{$"], [3.5, 5, 33, 25], [50, 30, 80.25, 55]
ANSWERS = {
    "a/1.jpg": detections((0, 0.75, SMALL), (1, 0.5, LARGE), (0, 0.25, LARGE), (2, 0.125, SMALL), cap=3),
    "a/1.png": detections((0, 0.5, SMALL)),
    "b/1.jpg": detections((1, 0.375, [1000, 500, 2000, 1300])),
    "b/é, 2.jpg": detections(),
}


class Answering:
    stage_name = "first"

    def __init__(self, plan, device, precision):
        self.device, threshold = device, plan.config["threshold"]
        self.class_names, self.category_ids = NAMES, [3, 17, 90]
        self.thresholds = np.float32([0.5, 0.25, 0.5] if threshold is None else [threshold] * 3)

    def detect(self, photos, proposals):
        return reversed([(index, ANSWERS[photo.name]) for index, photo in enumerate(photos)])


@pytest.fixture(autouse=True)
def photos(cwd, monkeypatch):
    saved = planning.plan("train", ["recipe=wsddn", "data.root=old"]).saved()
    checkpoint = Checkpoint(Path("last.ckpt"), "wsddn", NAMES, saved["choices"], saved["values"], {})
    monkeypatch.setattr("fulgurite.recipes.checkpoints.checkpoint.read_checkpoint", lambda _: checkpoint)
    monkeypatch.setattr("fulgurite.recipes.wsddn.commands.predict.Predictor", Answering)
    monkeypatch.setattr("fulgurite.recipes.wsddn.commands.predict._CHUNK", 3)
    monkeypatch.setattr(
        "fulgurite.recipes.wsddn.proposals.source.make_proposals",
        lambda photos, *_: ([np.int32([[0, 0, 9, 9]])] * len(photos), {}),
    )
    for name in ANSWERS:
        (cwd / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2560, 1400) if name == "b/1.jpg" else (90, 60)).save(cwd / "photos" / name)
    return cwd / "photos"


def predict(*overrides, folder="out"):
    assert main(["predict", "checkpoint=run", "input=photos", f"output_dir={folder}", *overrides]) == 0
    return Path(folder)


def boxes_in(file):
    coco = json.loads(file.read_bytes())
    return {
        image["file_name"]: [
            (each["category_id"], each["score"])
            for each in coco["annotations"]
            if each["image_id"] == image["id"]
        ]
        for image in coco["images"]
    }


def test_boxes_above_the_thresholds_reach_the_json_the_csv_and_the_pictures(photos):
    out = predict()
    coco = json.loads((out / "detections.json").read_bytes())
    assert (coco["info"]["version"], coco["info"]["image_folder"]) == (1, str(photos))
    assert coco["images"][2] == {"id": 3, "file_name": "b/1.jpg", "height": 1400, "width": 2560}
    assert [(each["id"], each["name"]) for each in coco["categories"]] == list(
        zip([3, 17, 90], NAMES, strict=True)
    )
    first = {"id": 1, "image_id": 1, "category_id": 3, "bbox": [3.5, 5, 29.5, 20], "area": 590}
    assert coco["annotations"][0] == first | {"iscrowd": 0, "score": 0.75} and len(coco["annotations"]) == 3
    with (out / "detections.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1:] == [
            ["a/1.jpg", "cat", "0.75", "3.5", "5.0", "33.0", "25.0"],
            ["a/1.jpg", "'=dog", "0.5", "50.0", "30.0", "80.25", "55.0"],
            ["a/1.png", *[""] * 6],
            ["b/1.jpg", "'=dog", "0.375", "1000.0", "500.0", "2000.0", "1300.0"],
            ["b/é, 2.jpg", *[""] * 6],
        ]
    drawn = {path.relative_to(out / "drawn").as_posix() for path in contents(out / "drawn")}
    assert drawn == {"a/1.jpg", "a/1.png.jpg", "b/1.jpg", "b/é, 2.jpg"}
    assert {path.name for path in out.iterdir()} == {"detections.json", "detections.csv", "drawn"}
    with Image.open(out / "drawn/b/1.jpg") as picture:
        left, _, right, bottom = picture.convert("L").point(lambda value: value > 70).getbbox()
        assert (picture.size, left, right, bottom) == ((1280, 700), 500, 1000, 650)


def test_one_threshold_and_a_number_to_draw():
    out = predict("threshold=0", "draw=1")
    assert boxes_in(out / "detections.json")["a/1.jpg"] == [(3, 0.75), (17, 0.5), (3, 0.25), (90, 0.125)]
    assert list(contents(out / "drawn")) == [out / "drawn/a/1.jpg"]


def test_tags_give_a_set_to_train_on(photos, capsys):
    with (photos / "tags.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [("a/1.jpg", "cat"), ("a/1.jpg", NAMES[2]), ("a/1.png", "cat"), ("b/1.jpg", "empty")]
        csv.writer(file).writerows([("file", "tags"), *rows, ("b/é, 2.jpg", "cat")])
    file = predict("tags=photos/tags.csv", "draw=0") / "coco/annotations.json"
    assert boxes_in(file) == {"a/1.jpg": [(3, 0.75), (90, 0.125)], "a/1.png": [(3, 0.5)], "b/1.jpg": []}
    assert "leaves out 1 tagged" in capsys.readouterr().out
    info = json.loads(file.read_bytes())["info"]
    assert "Model-labelled" in info["description"] and info["image_folder"] == str(photos)
    assert yolo_classes(Path("out")) == {"a__1": ["0", "2"], "a__1.png": ["0"], "b__1": []}
    assert Path("out/voc/ImageSets/Main/trainval.txt").read_text().split() == ["a__1", "a__1.png", "b__1"]


def yolo_classes(out):
    return {file.stem: file.read_text().split()[::5] for file in out.glob("yolo/labels/*/*.txt")}


def test_a_format_gives_a_set_of_the_boxes_above_the_thresholds_without_tags():
    Path("out/voc").mkdir(parents=True)  # the user's, and in nobody's way
    out = predict("format=yolo", "draw=0")
    assert yolo_classes(out) == {"a__1": ["0", "1"], "a__1.png": [], "b__1": ["1"], "é, 2": []}
    assert not (out / "coco").exists() and not any((out / "voc").iterdir())
    out = predict("format=coco", "draw=0", folder="other")
    assert boxes_in(out / "coco/annotations.json") == boxes_in(out / "detections.json")
    assert not (out / "yolo").exists()


@pytest.fixture
def drawn(monkeypatch):
    """The scores of the boxes in each picture."""
    scores = []
    monkeypatch.setattr(
        "fulgurite.recipes.wsddn.commands.predict.draw_boxes",
        lambda _, boxes: scores.append([b.score for b in boxes]),
    )
    return scores


def test_with_tags_the_pictures_show_the_set_to_train_on(photos, drawn):
    (photos / "tags.csv").write_text("file,tags\na/1.jpg,cat\na/1.png,cat\nb/1.jpg,empty\n")
    out = predict("tags=photos/tags.csv")
    exported = [[score for _, score in boxes] for boxes in boxes_in(out / "coco/annotations.json").values()]
    assert drawn == exported == [[0.75], [0.5], []]


def test_every_box_is_drawn(drawn, monkeypatch):
    monkeypatch.setitem(ANSWERS, "a/1.jpg", detections(*[(0, 0.75, SMALL)] * 130, cap=130))
    predict()
    assert list(map(len, drawn)) == [130, 0, 1, 0]


def test_each_chunk_gets_its_own_proposals_from_a_file(cwd, monkeypatch):
    np.savez("boxes.npz", **{name: [[k, 0, 50, 50]] for k, name in enumerate(ANSWERS)})

    def detect(_, photos, proposals):
        return [(k, detections((0, 0.75, boxes[0]))) for k, boxes in enumerate(proposals)]

    monkeypatch.setattr(Answering, "detect", detect)
    coco = json.loads((predict("data.proposals=boxes.npz") / "detections.json").read_bytes())
    found = [(each["id"], each["image_id"], each["bbox"][0]) for each in coco["annotations"]]
    assert found == [(k + 1, k + 1, k) for k in range(4)]


def test_what_is_done_is_kept_when_a_signal_comes(cwd, monkeypatch, capfd):
    def detect(_, photos, proposals):
        for index, each in enumerate(photos):
            if each.name == "b/é, 2.jpg":
                raise Stopped(143)
            yield index, ANSWERS[each.name]

    with monkeypatch.context() as patch:
        patch.setattr(Answering, "detect", detect)
        assert main(["predict", "checkpoint=run", "input=photos", "output_dir=out", "format=yolo"]) == 143
    kept = cwd / "out/incomplete"
    assert f"3 images are kept in {kept}" in capfd.readouterr().err
    assert list(kept.parent.iterdir()) == [kept]
    assert boxes_in(kept / "detections.json") == {
        "a/1.jpg": [(3, 0.75), (17, 0.5)],
        "a/1.png": [],
        "b/1.jpg": [(17, 0.375)],
    }
    assert yolo_classes(kept).keys() == {"a__1", "a__1.png"} and (kept / "yolo/data.yaml").exists()  # a chunk
    before = contents(kept)
    assert (predict() / "detections.csv").read_bytes().startswith(before[kept / "detections.csv"])
    assert contents(kept) == before and not (cwd / "out/incomplete-2").exists()


def test_the_students_sets_lose_only_a_few_photos_to_a_signal(photos, cwd, monkeypatch):
    for number in range(40):
        os.link(photos / "a/1.jpg", photos / f"{number:02}.jpg")

    def detect(_, photos, proposals):
        assert proposals is None
        yield from ((index, ANSWERS["a/1.jpg"]) for index in range(35))
        raise Stopped(143)

    monkeypatch.setattr("fulgurite.recipes.wsddn.commands.predict._CHUNK", 512)
    monkeypatch.setattr(Answering, "stage_name", "student")
    monkeypatch.setattr(Answering, "detect", detect)
    assert main(["predict", "checkpoint=run", "input=photos", "output_dir=out", "format=all"]) == 143
    kept = cwd / "out/incomplete"
    assert len(boxes_in(kept / "detections.json")) == 35
    listed = (kept / "voc/ImageSets/Main/trainval.txt").read_text().split()
    assert listed == sorted(yolo_classes(kept)) == [f"{number:02}" for number in range(32)]


def test_the_student_goes_through_parts_and_chunks_past_an_unreadable_photo(monkeypatch, drawn):
    def detect(_, photos, proposals):
        return [(index, ANSWERS[each.name]) for index, each in enumerate(photos) if each.name != "a/1.png"]

    monkeypatch.setattr("fulgurite.recipes.wsddn.commands.predict._STUDENTS_PART", 1)
    monkeypatch.setattr(Answering, "stage_name", "student")
    monkeypatch.setattr(Answering, "detect", detect)
    assert list(boxes_in(predict("draw=1") / "detections.json")) == ["a/1.jpg", "b/1.jpg", "b/é, 2.jpg"]
    assert drawn == [[0.75, 0.5]]


@pytest.mark.parametrize(("stage", "scores"), [("first", [0.9]), ("student", [0.9, 0.8])])
def test_with_tags_the_student_keeps_touching_objects(stage, scores, photos, monkeypatch):
    rows = (0, 0.9, [0, 0, 30, 30]), (0, 0.8, [12, 0, 42, 30]), (0, 0.7, [2, 2, 12, 12])
    monkeypatch.setitem(ANSWERS, "a/1.jpg", detections(*rows))
    monkeypatch.setattr(Answering, "stage_name", stage)
    (photos / "tags.csv").write_text("file,tags\na/1.jpg,cat\n")
    out = predict("tags=photos/tags.csv", "format=coco", "draw=0")
    assert [score for _, score in boxes_in(out / "coco/annotations.json")["a/1.jpg"]] == scores


def test_a_signal_in_the_middle_of_a_photo_leaves_a_whole_set(cwd, monkeypatch):
    rounded = writers._rounded

    def interrupted(found):
        yield from rounded(found)
        raise Stopped(143)

    first, second = photo(), photo()
    with (
        pytest.raises(Stopped),
        writers.CocoWriter(cwd / "a.json", {first: 1, second: 2}, NAMES, [3, 17, 90], {}) as coco,
    ):
        coco.add(first, ANSWERS["a/1.png"])
        monkeypatch.setattr(writers, "_rounded", interrupted)
        coco.add(second, ANSWERS["a/1.jpg"])
    assert boxes_in(cwd / "a.json") == {"a.png": [(3, 0.5)]}
    assert len(json.loads((cwd / "a.json").read_bytes())["annotations"]) == 1


def test_memory_does_not_grow_with_the_boxes(photos, monkeypatch):
    for number in range(60):
        os.link(photos / "a/1.jpg", photos / f"{number}.jpg")
    many = detections(*[(0, 0.75, SMALL)] * 100)

    def detect(_, photos, proposals):
        tracemalloc.start()
        return [(index, many) for index in range(len(photos))]

    monkeypatch.setattr(Answering, "detect", detect)
    try:
        predict("draw=0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6400 * 100  # a tenth of what so many boxes take as Python's objects


def test_earlier_pictures_are_no_input():
    first, second = predict("draw=1", "format=all", folder="photos"), predict("draw=0", folder="photos/again")
    assert boxes_in(first / "detections.json") == boxes_in(second / "detections.json")


@pytest.mark.parametrize(
    "name", ["detections.json", "detections.csv", "drawn/x.jpg", "coco/annotations.json", "yolo/x", "voc/x"]
)
def test_nothing_is_overwritten(name, cwd, capsys):
    (cwd / name).parent.mkdir(exist_ok=True)
    (cwd / name).write_text("mine")
    before = contents(cwd)
    line = ("predict", "checkpoint=run", "input=photos", "output_dir=.", "format=all")
    assert "already holds" in refusal(capsys, *line)
    assert contents(cwd) == before


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("threshold=30", "at most 1"),
        ("threshold=nan", "must be a number"),
        ("format=darknet", "one of coco, yolo, voc, all"),
        ("draw=true", "draw=True must be"),
        ("data.num_workers=-1", "data.num_workers"),
        ("input=nowhere", "does not exist"),
        ("output_dir=photos/a/1.jpg/out", "Cannot write"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(mistake, words, photos, cwd, capsys):
    assert words in refusal(capsys, "predict", "checkpoint=run", "input=photos", mistake)
    assert list(cwd.iterdir()) == [photos]
