import numpy as np
import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.photos import Detections
from fulgurite.recipes.wsddn.results.metrics import evaluate

from .sets import BOX, coco, herd, read, write, write_coco

PHOTOS = herd(20)


@pytest.fixture
def read_json(tmp_path):
    return lambda content, **data: read(write_coco(tmp_path / "set.json", tmp_path, PHOTOS, content), **data)


def test_ids_crowds_and_unused_categories(read_json):
    content = coco(PHOTOS)
    content["annotations"][0] |= {"iscrowd": 1, "image_id": "0", "category_id": 17.0}
    content["categories"][1]["supercategory"] = "pets"
    content["categories"] += [{"id": 0, "name": "pets"}, {"id": 1, "name": "dog"}]
    found = read_json(content)
    assert (found.class_names, found.category_ids) == (["cat", "dog", "traffic light"], [17, 18, 10])
    assert [photo.id for photo in found.train + found.val if photo.truth.difficult.any()] == [0]
    assert "No training photo has 'traffic light'" in found.problems[0]


def test_camera_traps(read_json, caplog):
    caplog.set_level("INFO")
    content = {
        "images": [
            {"id": stem, "file_name": f"{stem}.jpg", "location": i // 4} for i, stem in enumerate(PHOTOS)
        ],
        "annotations": [{"image_id": stem, "category_id": i % 2} for i, stem in enumerate(PHOTOS)],
        "categories": [{"id": 0, "name": "Empty"}, {"id": 1, "name": "fox"}],
    }
    found = read_json(content, group_by="Location")
    assert (found.class_names, found.problems) == (["fox"], [])
    assert [(photo.tags, photo.truth) for photo in found.val] == [((), None), ((0,), None)] * 2
    assert len({int(photo.id[1:]) // 4 for photo in found.val}) == 1
    assert caplog.text.count("'empty' (10 photos)") == 1
    with pytest.raises(UserError, match="Choose from 'folder', 'id', 'file_name', 'location'"):
        read_json(content, group_by="camera")


@pytest.mark.parametrize(
    ("section", "record", "words"),
    [
        ("annotations", {"image_id": 1, "category_id": 3}, r"annotations\[20\] has the category_id 3"),
        ("annotations", {"image_id": [], "category_id": 17}, r"annotations\[20\] has the image_id \[\]"),
        ("annotations", None, r"annotations\[20\] is None"),
        ("images", {"id": 2, "file_name": "p000.jpg"}, r"images\[20\] has the id 2, as an earlier"),
        ("images", {"id": 99}, r'images\[20\] needs an "id" and a "file_name"'),
        ("categories", {"name": "fox"}, r'categories\[3\] needs an "id"'),
    ],
)
def test_a_fault_is_raised_for_training_and_listed_for_checking(section, record, words, read_json):
    content = coco(PHOTOS)
    content[section].append(record)
    with pytest.raises(UserError, match=words) as error:
        read_json(content)
    assert str(error.value).replace("\n", " ") in read_json(content, command="check").problems


def test_a_photo_listed_twice_is_one_photo(read_json):
    content = coco(PHOTOS)
    content["images"].append({"id": 99, "file_name": "p000.jpg"})
    content["annotations"].append({"image_id": 99, "category_id": 18, "bbox": list(BOX)})
    found = read_json(content)
    assert [photo.tags for photo in found.train + found.val if photo.name == "p000.jpg"] == [(0, 1)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"images": [\n{"id": 1,', "line 2, column"),
        ("[]", 'no list "images"'),
        ('{"images": []}', 'no "annotations"'),
        ("[" * 100_000, "is not JSON"),
    ],
    ids=range(4),
)
def test_broken_json(text, words, tmp_path):
    with pytest.raises(UserError, match=f"set.json.*{words}"):
        read(write(tmp_path / "set.json", text), command="check")


def test_detections_in_a_crowd_do_not_count_against_the_map(read_json):
    content = coco(PHOTOS)
    content["annotations"].append({"image_id": 0, "category_id": 17, "bbox": [22, 0, 19, 23], "iscrowd": 1})
    found = read_json(content)
    (photo,) = (photo for photo in found.train + found.val if photo.id == 0)
    boxes, scores = np.float32([[25, 2, 30, 8]] * 3 + [BOX]), np.float32([0.9, 0.8, 0.7, 0.6])
    detections = Detections(boxes, scores, np.zeros(4, np.int64), boxes[:3], scores[:3])
    assert evaluate(found.class_names, [photo], [detections])[0].metrics["map"] == 1


def test_images_may_name_their_splits(read_json):
    content = coco(PHOTOS)
    for image in content["images"]:
        image["split"] = "train" if image["id"] < 17 else "Val"
    assert [photo.id for photo in read_json(content).val] == [17, 18, 19]
