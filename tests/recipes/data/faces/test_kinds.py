import io

import numpy as np
import pytest
from PIL import Image

from fulgurite.recipes import UserError
from fulgurite.recipes.data.faces import presence, yunet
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
    "people from afar": (20, [(64, 128)] * 3, "other", "photos"),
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


def judged(name, **options):
    side, sizes, *_ = SETS[name]
    sample = encoded(photo((0, 0, side, 0), size=size, grey=i) for i, size in enumerate(sizes))
    return Alignment("auto", (256, 128)).judge(list(sample), **options)


def go_offline(monkeypatch):
    def detector():
        raise UserError("Add data.align=false.")

    monkeypatch.setattr(yunet, "detector", detector)


@pytest.mark.parametrize("name", ["snapshots", "crops of another size", "things", "people from afar"])
def test_an_opencv_without_that_detector_asks_yunet(detector, monkeypatch, name):
    monkeypatch.setattr(presence, "_cascade", lambda: None)
    assert judged(name) == SETS[name][2]


def test_with_neither_detector_only_what_cannot_be_photos_is_taken(detector, monkeypatch):
    monkeypatch.setattr(presence, "_cascade", lambda: None)
    go_offline(monkeypatch)
    assert judged("crops") is judged("snapshots", may_download=False) is None
    with pytest.raises(UserError, match=r"(?s)data\.align=auto needs.*data\.align=false"):
        judged("snapshots")


def test_yunet_is_fetched_where_opencv_finds_only_some_faces(detector, monkeypatch):
    found = iter([0, 0, 0.25])
    monkeypatch.setattr(presence, "_cascade_share", lambda *_, **__: next(found))
    assert judged("snapshots") == "photos"


def test_yunet_finds_what_opencv_misses_if_it_needs_no_download(detector, monkeypatch):
    monkeypatch.setattr(presence, "_cascade_share", lambda *_, **__: 0)
    assert (judged("snapshots"), detector.calls) == ("other", 0)
    monkeypatch.setattr(yunet, "is_at_hand", lambda: True)
    assert [judged(name) for name in ("snapshots", "crops", "things")] == ["photos", "crops", "other"]


def test_a_missing_file_is_not_at_hand(monkeypatch, tmp_path):
    for named in ("", str(tmp_path / "missing.onnx")):
        monkeypatch.setenv(yunet.VARIABLE, named)
        assert not yunet.is_at_hand()


def test_images_that_are_ready_for_the_model_are_not_searched(monkeypatch):
    monkeypatch.delattr(presence, "_shares")
    assert not Alignment("auto", (112, 112)).are_photos(list(encoded([photo(size=(112, 112))])))
