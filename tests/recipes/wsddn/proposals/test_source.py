import logging

import numpy as np
import pytest

from fulgurite.recipes.config import planning
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.proposals import source

from .samples import BOXES, get, photo, refusal, same, write_json, write_npz

PHOTOS = [photo(f"p{number}.jpg") for number in range(12)]


def spread(size=(47, 91), count=300):
    """Boxes all over a photo."""
    points = np.random.default_rng(0).integers(0, size[::-1], (count, 2, 2))
    return np.sort(points, axis=1).reshape(-1, 4) + np.array([0, 0, 1, 1])


def for_all(path, boxes, photos=PHOTOS):
    return write_npz(path, {one.name: boxes for one in photos})


def test_swapped_axes_are_refused_with_the_cure_that_works(tmp_path):
    file = for_all(tmp_path / "a.npz", BOXES[:, [1, 0, 3, 2]])
    message = refusal(PHOTOS, file)
    assert all(part in message for part in (str(file), "p0.jpg", "data.proposal_order=yxyx"))
    same(get(PHOTOS, file, order="yxyx"), [BOXES] * 12)
    assert "data.proposal_order=xyxy" in refusal(PHOTOS, for_all(file, BOXES), order="yxyx")


def test_square_photos_do_not_hide_swapped_axes(tmp_path):
    photos = PHOTOS[:2] + [photo(f"s{number}.jpg", size=(91, 91)) for number in range(30)]
    assert "swapped" in refusal(photos, for_all(tmp_path / "a.npz", BOXES[:, [1, 0, 3, 2]], photos))


def test_each_split_is_judged_alone(tmp_path):
    for_all(tmp_path / "train.npz", BOXES, PHOTOS[:10])
    for_all(tmp_path / "val.npz", BOXES * 3, PHOTOS[10:])
    assert "val.npz leave 2 of 2" in refusal(PHOTOS, tmp_path)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        (spread((70, 130)), "another data set"),
        (spread((35, 68)), "only a corner"),
        (spread((20, 40), 10), "only a corner"),
        (spread() / (91, 47, 91, 47), "only a corner"),
        (np.array([[60, 11, 30, 29]]), "not a corner and a size"),
    ],
)
def test_boxes_of_other_photos(tmp_path, boxes, cause):
    message = refusal(PHOTOS, for_all(tmp_path / "a.npz", boxes))
    assert all(part in message for part in (cause, "a.npz", "p0.jpg", "fulgurite propose"))


def test_names_of_other_photos(tmp_path):
    assert "0 of 12 photos. It lacks p0.jpg" in refusal(PHOTOS, write_npz(tmp_path / "a.npz", {"x": BOXES}))
    assert "6 of 12 photos" in refusal(PHOTOS, for_all(tmp_path / "a.npz", BOXES, PHOTOS[:6]))


def test_a_few_odd_photos_are_problems(tmp_path):
    sets = {one.name: spread() for one in PHOTOS[2:]} | {"p2.jpg": BOXES[:0], "p3.jpg": BOXES * 2}
    sets["p4.jpg"] = np.array([[np.nan, 0, 5, 5], [-1, 0, 92, 48]])
    problems = []
    found = get(PHOTOS, write_npz(tmp_path / "a.npz", sets), problems=problems)
    same(found[:5], [[], [], [], [[0, 4, 91, 47], [10, 0, 40, 47]], [[0, 0, 91, 47]]])
    assert len(problems) == 3
    assert "fit 1 of 9 photos badly: p3.jpg" in problems[0]
    assert "NaN or infinite corners, in 1 of 12 photos, such as p4.jpg" in problems[1]
    assert "3 of 12 photos have no proposals" in problems[2]


def test_a_detector_may_find_only_central_objects_or_jut_out(tmp_path):
    for boxes in (spread((15, 30)) + np.array([20, 12, 20, 12]), np.array([[-4, 3, 99, 50]])):
        file = write_json(tmp_path / "a.json", {one.name: boxes for one in PHOTOS})
        assert all(map(len, get(PHOTOS, file, problems=(problems := []))))
        assert not problems


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.proposal_order", "xywh"),
        *(("data.max_proposals", count) for count in (0, 2.5, True, "null")),
        ("propose.max_side", "big"),
        ("data.num_workers", -1),
    ],
)
def test_settings(key, value):
    with pytest.raises(UserError, match=key):
        planning.plan("train", ["recipe=wsddn", f"{key}={value}"])


@pytest.fixture
def near(tmp_path, monkeypatch):
    """A data set's folder. A search gives each photo the last of the boxes."""
    monkeypatch.setattr(source, "make_proposals", lambda photos, *_: ([BOXES[2:]] * len(photos), {}))
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def test_the_file_found_is_named(near, caplog):
    write_npz(near / "a-proposals.npz", {"x": BOXES})
    file = for_all(near.parent / "proposals.npz", BOXES)
    with caplog.at_level(logging.INFO, "fulgurite"):
        same(get(PHOTOS[3:5], near=near), [BOXES] * 2)
    assert caplog.messages == [f"Proposals: {file}."]


def test_files_of_splits_are_found_together(near):
    for_all(near / "proposals_train.npz", BOXES, PHOTOS[:11])
    for_all(near / "proposals_val.npz", BOXES[:1], PHOTOS[11:])
    same(get(PHOTOS, near=near), [BOXES] * 11 + [BOXES[:1]])


def test_annotations_and_unrelated_files_are_not_taken(near, caplog):
    (near / "proposals").mkdir()
    for name in ("proposals.json", "proposals/instances.json"):
        write_json(near / name, {one.name: BOXES for one in PHOTOS})
    for_all(near / "boxes.npz", BOXES)
    for_all(near / "proposals.npz", BOXES, PHOTOS[:3])
    (near / "proposals.pkl").write_text("a grant")
    same(get(PHOTOS, near=near), [BOXES[2:]] * 12)
    assert "proposals.npz has proposals for 3 of 12" in caplog.text
