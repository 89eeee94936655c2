import io

import numpy as np
import pytest
from PIL import Image

from fulgurite.recipes.data.faces import kinds
from fulgurite.recipes.data.faces.kinds import Alignment

from .stand_in import photo


def encoded(images):
    for image in images:
        image.save(file := io.BytesIO(), "BMP")
        yield file.getvalue()


SETS = {  # the face's side, each image's size, and the kind for a model of unknown use and for a face model
    "snapshots": (50, [(200, 150)] * 3, "photos", "photos"),
    "loose squares": (110, [(250, 250)] * 3, "photos", "photos"),
    "tight photos": (90, [(90, 100), (100, 95), (95, 130)], "photos", "photos"),
    "crops": (100, [(112, 112)] * 3, "crops", "crops"),
    "crops of another size": (140, [(160, 160), (150, 150), (160, 160)], "crops", "crops"),
    "things": (0, [(200, 150)] * 3, "other", "photos"),
    "things of the model's size": (0, [(128, 256)] * 3, "other", "crops"),
    "people of the model's size": (30, [(128, 256)] * 3, "other", "crops"),
    "thumbnails": (20, [(30, 25)] * 3, "other", "crops"),
}


@pytest.mark.parametrize("name", SETS)
def test_a_set_is_judged_without_the_detector(detector, name):
    side, sizes, *expected = SETS[name]
    sample = list(encoded(photo((0, 0, side, 0), size=size, grey=i) for i, size in enumerate(sizes)))
    found = [Alignment("auto", (256, 128), known).judge([*sample, b"junk"]) for known in (None, "crops")]
    assert (found, detector.calls) == (expected, 0)


def test_a_few_faces_make_no_set_of_photos(detector):
    sample = encoded(photo((0, 0, 50 * (i < 2), 0), grey=i) for i in range(5))
    assert Alignment("auto", (112, 112)).judge(list(sample)) == "other"


def test_opencvs_own_detector_is_there_and_finds_no_face_in_noise():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 150, 3), np.uint8))
    assert Alignment("auto", (112, 112)).judge(list(encoded([noise]))) == "other"


def test_an_opencv_without_that_detector_takes_crops_as_they_are(monkeypatch, caplog):
    monkeypatch.delattr("cv2.CascadeClassifier")
    monkeypatch.setattr(kinds, "_cascade", kinds._cascade.__wrapped__)
    sample = list(encoded(photo((0, 0, 140, 0), size=(160, 160), grey=i) for i in range(3)))
    assert [Alignment("auto", (112, 112), known).judge(sample) for known in (None, "crops")] == [
        "other",
        "crops",
    ]
    assert "data.align=true" in caplog.text
