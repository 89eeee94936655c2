"""What ``results`` writes is read back, and is not taken for drawn boxes until someone has corrected it."""

import shutil

import numpy as np
import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.photos import Detections
from fulgurite.recipes.wsddn.results.labelled_sets import LabelledSets
from fulgurite.recipes.wsddn.results.review import write_review

from .sets import BOX, read, write, write_images
from .tools import objects

CLASSES = ["cat", "dog"]


@pytest.fixture
def root(tmp_path):
    root = write_images(tmp_path / "photos", [f"{name}/{i}" for name in CLASSES for i in range(3)])
    (write_images(root / "cat", "x") / "x.jpg").rename(root / "cat" / "0.png")
    return root


@pytest.fixture
def results(root):
    found, box, score = read(root), np.float32([BOX]), np.ones(1, np.float32)
    return [(p, Detections(box, score, np.int64(p.tags), box, score)) for p in found.train + found.val]


@pytest.mark.parametrize("form", ["yolo", "voc"])
def test_a_model_labelled_set(form, root, results, tmp_path):
    LabelledSets(tmp_path, [form], [photo for photo, _ in results], CLASSES, {}).add(results, 0)
    found = read(tmp_path / form)
    boxes = objects(found, found.train + found.val)
    assert len(boxes) == 7 and all(own == [(stem[:3], BOX)] for stem, own in boxes.items())
    with pytest.raises(UserError, match="model-labelled"):
        read(root, boxes=tmp_path / form)


def test_the_photos_to_correct(root, results, tmp_path):
    folder = write_review(tmp_path / "review", results, CLASSES)
    tasks, xml = folder / "label-studio-tasks.json", folder / "cvat-boxes.xml"
    for path in (folder, tasks, xml, shutil.copy(xml, tmp_path)):
        with pytest.raises(UserError, match=r"model-labelled|predictions are not read"):
            read(root, boxes=path)
    export = write(tmp_path / "export.json", tasks.read_text().replace('"predictions"', '"annotations"'))
    write(xml, xml.read_text().replace('"auto"', '"manual"'))
    for path in (export, xml, folder):
        found = read(root, boxes=path)
        assert len(found.train) > 3
        for photo in found.train:
            assert photo.drawn.labels.tolist() == [CLASSES.index(photo.path.parent.name)]
            np.testing.assert_allclose(photo.drawn.boxes, [BOX], atol=1e-3)
