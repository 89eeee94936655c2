import functools
import json
import pickle
import zipfile

import numpy as np
import pytest

from fulgurite.recipes.wsddn.proposals import npz
from fulgurite.recipes.wsddn.proposals.files import _MAX_GIB, candidates

from ...data.folders import write_lfs_pointer
from .samples import (
    BOXES,
    INCLUSIVE,
    get,
    photo,
    refusal,
    same,
    save_mat,
    save_mat73,
    to_matlab,
    write_json,
    write_mat,
    write_npz,
    write_pkl,
)

WRITERS = {
    "a.npz": write_npz,
    "a.PKL": write_pkl,
    "a.json": write_json,
    "v5.mat": write_mat,
    "v73.mat": functools.partial(write_mat, save=save_mat73),
}
PHOTOS = [photo(f"{number:06}.jpg", f"{number:06}") for number in (12, 5, 7, 30)]


@pytest.mark.parametrize("counts", [(3, 1, 0, 2), (1, 1, 1, 1), (3,), (1,), (3, 3)])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_boxes(tmp_path, name, counts):
    sets = {one.id: BOXES[:count] for one, count in zip(PHOTOS, counts, strict=False)}
    file = WRITERS[name](tmp_path / name, sets)
    same(get(PHOTOS[: len(counts)][::-1], file), list(sets.values())[::-1])


@pytest.mark.parametrize("save", [save_mat, save_mat73])
def test_a_lone_empty_cell(tmp_path, save):
    same(get(PHOTOS[:1], write_mat(tmp_path / "a.mat", {"000012": BOXES[:0]}, save)), [[]])


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_is_named(tmp_path, name):
    file = WRITERS[name](tmp_path / name, {"000012": BOXES})
    content = file.read_bytes()
    for kept in (0, 7, len(content) // 2):
        file.write_bytes(content[:kept])
        assert str(file) in refusal(PHOTOS[:1], file)


@pytest.mark.parametrize("save", [save_mat, save_mat73])
@pytest.mark.parametrize("names", [("boxes", "scores"), ("bboxes", "bboxes_scores")])
def test_a_folder_of_a_file_an_image(tmp_path, save, names):
    scores = np.array([[0.1], [0.9], [0.5]])
    for stem, count in (("000012", 3), ("000005", 1), ("000007", 0)):
        values = to_matlab(BOXES[:count]), scores[:count]
        save(tmp_path / f"{stem}.mat", dict(zip(names, values, strict=True)))
    (tmp_path / "._000012.mat").write_text("a Mac's")
    (tmp_path / "999999.mat").write_text("not asked for, so not read")
    same(get(PHOTOS[:3], tmp_path, max_boxes=2), [BOXES[1:], BOXES[:1], []])


def test_scores_choose_the_boxes(tmp_path):
    sets, scores = {"000012": BOXES}, [np.array([[-3.0], [-2], [4]])]
    files = [
        write_pkl(tmp_path / "1.pkl", sets, scores=scores),
        write_pkl(tmp_path / "2.pkl", sets, "ids", objectness_logits=scores, bbox_mode=0),
        write_mat(tmp_path / "5.mat", sets, boxScores=scores),
        write_mat(tmp_path / "7.mat", sets, save_mat73, boxScores=scores),
    ]
    for file in files:
        same(get(PHOTOS[:1], file, max_boxes=1) + get(PHOTOS[:1], file, max_boxes=2), [BOXES[2:], BOXES[1:]])


def test_a_folder_of_a_file_a_split(tmp_path):
    write_mat(tmp_path / "voc_2007_train.mat", {"000012": BOXES})
    write_mat(tmp_path / "voc_2007_trainval.mat", {"000012": BOXES, "000005": BOXES[:2]})
    write_mat(tmp_path / "voc_2007_test.mat", {"000007": BOXES[1:]})
    (tmp_path / "metrics.json").write_text("{}")
    same(get(PHOTOS[:3], tmp_path), [BOXES, BOXES[:2], BOXES[1:]])


@pytest.mark.parametrize("images", [np.array([[12.0], [5.0]]), np.array(["000012", "5     "])])
def test_matlab_names_as_numbers_or_padded_rows(tmp_path, images):
    file = write_mat(tmp_path / "a.mat", {1: BOXES, 2: BOXES[:1]}, images=images)
    same(get(PHOTOS[:2], file), [BOXES, BOXES[:1]])


def test_the_last_uint16_does_not_wrap(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.array([[0, 0, 65535, 8]], np.uint16))
    same(get([photo("a.png", size=(9, 65536))], tmp_path / "a.npz"), [[[0, 0, 65536, 9]]])


def test_detectron2s_boxes_are_continuous(tmp_path):
    for mode, box in enumerate(([1.5, 2, 30, 40.25], [1.5, 2, 28.5, 38.25])):
        content = {b"ids": [np.int64(12)], b"boxes": [np.array([box])], b"bbox_mode": mode}
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        same(get(PHOTOS[:1], tmp_path / "a.pkl"), [[[1.5, 2, 30, 40.25]]])


def test_a_coco_set_goes_by_its_file_names(tmp_path):
    images = [
        {"id": 5, "file_name": "000012.jpg", "height": 47, "width": 91},
        {"id": 12, "file_name": "5.jpg"},
    ]
    boxes = [{"image_id": 5, "bbox": [1, 2, 3, n], "score": n, "category_id": n} for n in (4, 6, 5)]
    file = tmp_path / "a.json"
    file.write_text(json.dumps({"images": images, "annotations": boxes}), encoding="utf-16")
    same(get(PHOTOS[:2], file, max_boxes=1), [[[1, 2, 4, 8]], []])
    assert "the file says 91 by 47" in refusal([photo("000012.jpg", size=(60, 110))], file)


def test_results_may_leave_out_most_photos(tmp_path):
    photos = [photo(f"p{number}.jpg", number) for number in range(30)]
    same(get(photos, write_json(tmp_path / "a.json", {1: BOXES})), [[], BOXES] + [[]] * 28)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"image_id": 12, "bbox": [1, 2, 3]}]', "box 1 needs numbers"),
        ('[{"image_id": 12, "bbox": "1234"}]', "box 1 needs numbers"),
        ('[{"bbox": [1, 2, 3, 4]}]', "box 1 has no image_id"),
        ('{"images": [{"id": 1}], "annotations": [{"image_id": 2}]}', "not among the images"),
        ('{"map": 3}', "neither a list"),
        ("[\n{]", "line 2"),
        ("[]", "is empty"),
    ],
)
def test_broken_json(tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content)
    assert cause in refusal(PHOTOS[:1], tmp_path / "a.json")


def test_files_that_say_too_little(tmp_path):
    cells = [to_matlab(BOXES)] * 2
    assert "no variable called images" in refusal(PHOTOS, save_mat(tmp_path / "a.mat", {"boxes": cells}))
    assert "no variable called boxes" in refusal(PHOTOS, save_mat(tmp_path / "b.mat", {"bbs": cells}))
    file = save_mat(tmp_path / "c.mat", {"boxes": cells, "images": ["a", "b", "c"]})
    assert "3 images but has 2 cells" in refusal(PHOTOS, file)
    file = write_pkl(tmp_path / "a.pkl", {12: BOXES}, scores=[np.ones(2)])
    assert "image 12: it has 3 boxes but 2 scores" in refusal(PHOTOS[:1], file)
    (tmp_path / "a.txt").touch()
    assert ".npz, .mat" in refusal(PHOTOS, tmp_path / "a.txt")
    assert "data.proposals=" in refusal(PHOTOS, tmp_path / "gone.npz")


def test_npz_refusals(tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, **{"12": INCLUSIVE.astype(object), "5": INCLUSIVE.T})
    assert "allow_pickle" in refusal(PHOTOS[:1], file)
    assert "array 5: its boxes have the shape [4, 3]" in refusal(PHOTOS[1:2], file)
    with zipfile.ZipFile(file, "a") as zipped:
        zipped.comment = b"fulgurite proposals 3"
    assert "later release" in refusal(PHOTOS, file)


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_MAX_MEMBER_BYTES", 100)
    monkeypatch.setitem(_MAX_GIB, ".json", 100 / 2**30)
    assert "more than" in refusal(PHOTOS[:1], write_npz(tmp_path / "a.npz", {"12": BOXES}))
    assert "larger than" in refusal(PHOTOS[:1], write_json(tmp_path / "a.json", {"12": BOXES}))


def test_only_what_is_named_like_proposals_is_a_candidate(tmp_path):
    for folder in ("birds/MCG-Pascal-boxes", "fish", "selective_search_data", "my_proposals_paper", "train"):
        (tmp_path / folder).mkdir(parents=True)
    taken = ["birds/EdgeBoxesVOC2007test.mat", "birds-proposals.npz", "proposals_train.pkl"]
    for name in (*taken, "fish-proposals.npz", "birds/proposals.json", "birds/boxes.npz", "birds/imdb.mat"):
        (tmp_path / name).touch()
    found = [path.relative_to(tmp_path).as_posix() for path in candidates(tmp_path / "birds")]
    assert found == [taken[0], "birds/MCG-Pascal-boxes", *taken[1:], "selective_search_data"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_git_lfs_has_not_fetched_says_so(tmp_path, name):
    write_lfs_pointer(tmp_path / name)
    assert "git lfs pull" in refusal(PHOTOS, tmp_path / name)


@pytest.mark.parametrize("save", [save_mat, save_mat73])
def test_a_file_an_image_as_in_fast_rcnns_demo(tmp_path, save):
    file = save(tmp_path / "000012_boxes.mat", {"boxes": INCLUSIVE})
    save(tmp_path / "000005_boxes.mat", {"boxes": INCLUSIVE[2:]})
    same(get(PHOTOS[:1], file), [BOXES])
    same(get(PHOTOS[:2], tmp_path), [BOXES, BOXES[2:]])
    assert "0 of 1 photos" in refusal(PHOTOS[1:2], file)


def test_a_photo_may_itself_be_called_boxes(tmp_path):
    file = save_mat(tmp_path / "two_boxes.mat", {"boxes": to_matlab(BOXES)})
    same(get([photo("two_boxes.jpg")], file), [BOXES])


def test_a_lone_photo_takes_a_file_that_names_none(tmp_path):
    file = save_mat(tmp_path / "boxes.mat", {"boxes": to_matlab(BOXES)})
    same(get(PHOTOS[:1], file), [BOXES])
    assert "0 of 2 photos" in refusal(PHOTOS[:2], file)
    same(get(PHOTOS[:1], save_mat(file, {"boxes": INCLUSIVE}), order="xyxy"), [BOXES])
