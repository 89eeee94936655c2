import shutil

import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.annotations.inputs import read_input

from .sets import CLASSES, TRAIN, VAL, names, write, write_coco, write_csv, write_images, write_voc


def photos(path, tags=None, class_names=CLASSES):
    return read_input(path, tags=tags, class_names=class_names, negative_tags=["empty"])


def test_a_folder_or_one_image(tmp_path, caplog):
    write(write_images(tmp_path, ["b", "deep/a", ".hidden"]) / "broken.jpg", "")
    assert names(photos(tmp_path)) == ["b.jpg", "deep/a.jpg"]
    assert "broken.jpg" in caplog.text
    (one,) = photos(tmp_path / "deep" / "a.jpg")
    assert (one.id, one.size, one.tags) == ("a.jpg", (23, 41), ())
    with pytest.raises(UserError, match="no readable image"):
        photos(tmp_path / "broken.jpg")


@pytest.mark.parametrize(
    ("form", "first_id"),
    [
        (lambda f: write_voc(f, train=TRAIN, val=VAL), "a"),
        (lambda f: write_coco(f / "x.json", f / "JPEGImages", TRAIN | VAL), 0),
        (lambda f: write_csv(f / "x.csv", f / "JPEGImages", TRAIN | VAL), "a.jpg"),
    ],
)
def test_tags_reach_the_photos_and_their_copies(form, first_id, tmp_path, caplog):
    tags = form(tmp_path / "set")
    folder = write_images(tmp_path / "set" / "JPEGImages", ["untagged"])
    for place in (folder, shutil.copytree(folder, tmp_path / "copy")):
        found = photos(place, tags)
        assert [photo.tags for photo in found] == [(0, 2), (1,), (), (0,), (1,), ()]
        assert (found[0].id, found[0].path, found[0].truth) == (first_id, place / "a.jpg", None)
    assert "such as untagged.jpg" in caplog.text
    with pytest.raises(UserError, match="'traffic light', which the checkpoint lacks"):
        photos(folder, tags, ["cat", "dog"])
    with pytest.raises(UserError, match="names none of the images"):
        photos(folder / "untagged.jpg", tags)


def test_class_folders_are_their_own_tags(tmp_path):
    write_images(tmp_path, ["train/dog/1", "train/empty/1", "val/cat/1"])
    assert [photo.tags for photo in photos(tmp_path, tmp_path)] == [(1,), (), (0,)]
