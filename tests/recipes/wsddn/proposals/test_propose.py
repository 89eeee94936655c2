import dataclasses
import json

import numpy as np
import pytest

from fulgurite.recipes.config.planning import plan
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.commands.propose import propose, recall
from fulgurite.recipes.wsddn.photos import GroundTruth
from fulgurite.recipes.wsddn.proposals import selective_search
from fulgurite.recipes.wsddn.proposals.npz import write_npz

from .samples import BOXES, get, paint, photo, same


def run(root, *overrides):
    pytest.importorskip("cv2.ximgproc")
    search = ["propose.method=selective_search", "propose.max_side=48"]
    propose(plan("propose", ["recipe=wsddn", f"data.root='{root}'", *search, *overrides]))


def test_recall():
    objects = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]], np.float32)
    truth = GroundTruth(objects, np.zeros(3, np.int64), np.array([False, False, True]))
    annotated = dataclasses.replace(photo("a.jpg"), truth=truth)
    boxes = np.array([[0, 0, 10, 5], [20, 0, 30, 4.9], [40, 0, 50, 10]], np.float32)
    assert recall([annotated, annotated, photo("b.jpg")], [boxes, boxes[:0], boxes]) == 1 / 4
    boxes[1, 3] = 7.5
    assert [recall([annotated], [boxes], iou) for iou in (0.5, 0.75, 0.76)] == [1, 0.5, 0]
    assert recall([photo("b.jpg")], [boxes]) is None


def test_a_plain_folder(cwd, capsys, monkeypatch):
    photos = [paint(cwd / "photos", name, seed=len(name)) for name in ("file.png", "ü 1.jpg", "ü 1.png")]
    run(cwd / "photos")
    (file,) = cwd.glob("outputs/*/proposals.npz")
    summary, path = capsys.readouterr().out.splitlines()[-2:]
    assert path == str(file)
    assert summary.startswith("3 photos")
    assert "Recall" not in summary
    monkeypatch.delattr(selective_search, "search_photo")  # so these come from the cache
    same(get(photos, file), get(photos))
    with np.load(file) as arrays:
        assert arrays["file.png"].max(axis=0)[2:].tolist() == [90, 46]


def test_a_data_set_with_boxes_and_a_file_that_is_not_ours(tmp_path, capsys):
    images = [{"id": n, "file_name": paint(tmp_path / "set", f"p{n}.png").name} for n in range(1, 7)]
    boxes = [
        {"id": n, "image_id": n, "category_id": 1 + n % 2, "bbox": [45, 15, 23, 16]} for n in range(1, 7)
    ]
    coco = {
        "images": images,
        "annotations": boxes,
        "categories": [{"id": n, "name": f"c{n}"} for n in (1, 2)],
    }
    (tmp_path / "set/instances.json").write_text(json.dumps(coco))
    np.savez(theirs := tmp_path / "proposals.npz", a=BOXES)
    for _ in range(2):
        run(tmp_path / "set/instances.json", f"output_dir='{tmp_path}'")
    assert "Recall at IoU 0.5: 100.0%, and at 0.75: " in capsys.readouterr().out
    assert {file.name: sorted(np.load(file)) for file in tmp_path.glob("*.npz")} == {
        theirs.name: ["a"],
        "proposals-2.npz": list("123456"),
    }


@pytest.mark.parametrize(
    "names",
    [
        ["a.png"],
        ["day/a.png"],
        ["a.png", "day/a.png", "night/a.png"],
        ["train/a.png", "test/a.png"],
        [f"{split}/{tag}/1.png" for split in ("train", "val") for tag in ("cat", "dog")],
    ],
)
def test_every_photo_of_a_folder_gets_its_own_boxes(tmp_path, names):
    photos = [paint(tmp_path / "set", name, seed=seed) for seed, name in enumerate(names)]
    run(tmp_path / "set", f"output_dir='{tmp_path}'")
    same(get(photos, near=tmp_path / "set", max_side=None), get(photos))


def test_splits_whose_ids_repeat_are_written_by_path(tmp_path):
    photos = [photo("a.jpg", 0, folder=f"/set/{split}") for split in ("train", "val")]
    with (tmp_path / "a.npz").open("wb") as file:
        write_npz(file, photos, [BOXES, BOXES[:1]])
    same(get(photos, tmp_path / "a.npz") + get(photos[1:], tmp_path / "a.npz"), [BOXES, BOXES[:1], BOXES[:1]])


def test_a_folder_without_photos_leaves_nothing(cwd):
    with pytest.raises(UserError, match=str(cwd)):
        run(cwd)
    assert not list(cwd.iterdir())


def test_a_sets_missing_photo_is_named(tmp_path, capsys):
    rows = [f"{paint(tmp_path, f'p{n}.png').name},c{n % 2}" for n in range(6)]
    (tmp_path / "tags.csv").write_text("\n".join(["file,tags", *rows, "gone.png,c0"]))
    run(tmp_path, f"output_dir='{tmp_path}'")
    assert "unreadable images: 'gone.png'" in "".join(capsys.readouterr())
