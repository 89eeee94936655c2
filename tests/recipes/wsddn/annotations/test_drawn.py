import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fulgurite.data.images.decode import decode_upright
from fulgurite.recipes.errors import UserError

from .sets import (
    BOX,
    SIZE,
    TRAIN,
    VAL,
    herd,
    names,
    read,
    run_on,
    write,
    write_beside,
    write_csv,
    write_images,
)
from .tools import (
    EXPORTS,
    objects,
    write_box_table,
    write_cvat,
    write_labelme,
    write_labels,
    write_names,
    write_tasks,
    write_xml,
    write_yaml,
)

CAT, DOG = [("cat", BOX)], [("dog", BOX)]
DRAWN = {"cat1": CAT + DOG, "dog2": DOG}


@pytest.fixture
def root(tmp_path):
    """Both classes have a photo called ``same``."""
    stems = [
        f"{name}/{stem}" for name in ("cat", "dog") for stem in ("same", *(f"{name}{i}" for i in range(4)))
    ]
    return write_images(tmp_path / "photos", [*stems, "cat/my cat (2)", "dog/007"])


def drawn(found):
    return objects(found, found.train, "drawn")


def drawn_names(found):
    return [photo.name for photo in found.train if photo.drawn]


@pytest.mark.parametrize("place", ["boxes", "photos/boxes", "photos"])
@pytest.mark.parametrize("form", EXPORTS)
def test_every_form_in_every_place(form, place, root, tmp_path):
    path = EXPORTS[form](tmp_path / place, DRAWN | {"cat3": []})
    found = read(root, boxes=path)
    assert (found.class_names, len(found.train + found.val), found.problems) == (["cat", "dog"], 12, [])
    assert drawn(found) == drawn(read(root, boxes=tmp_path / place)) == DRAWN
    assert [photo.tags for photo in found.train if photo.drawn] == [(0, 1), (1,)]
    assert not any(photo.truth for photo in found.train + found.val)


@pytest.mark.parametrize(
    ("make", "suffix"), [(write_xml, "xml"), (write_labelme, "json"), (write_labels, "txt")]
)
def test_files_beside_the_photos_themselves(make, suffix, root):
    make(write_names(root / "classes.txt").parent, {"dog/same": DOG})
    for path in (root, root / "dog", root / "dog" / f"same.{suffix}"):
        found = read(root, boxes=path)
        assert (drawn_names(found), len(found.train + found.val)) == (["dog/same.jpg"], 12)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("dog/same", "dog/same"),
        ("C:\\Users\\me\\Dog\\SAME", "dog/same"),
        ("dog__same", "dog/same"),
        ("photos__dog__same", "dog/same"),
        ("images/0a1b2c3d__4e5f6a7b-dog__same", "dog/same"),
        ("../../media/upload/1/0a1b2c3d-my_cat_2", "cat/my cat (2)"),
        ("dog1_jpg.rf.0123456789abcdef", "dog/dog1"),
        ("7", "dog/007"),
    ],
)
def test_names(written, name, root, tmp_path):
    assert drawn_names(read(root, boxes=write_cvat(tmp_path / "x.xml", {written: DOG}))) == [f"{name}.jpg"]


@pytest.mark.parametrize("written", ["cat/dog1", "cat__dog1", "fox"])
def test_a_missing_photo_is_named(written, root, tmp_path):
    found = read(root, boxes=write_cvat(tmp_path / "x.xml", DRAWN | {written: DOG}))
    assert drawn(found) == DRAWN
    assert f"x.xml, image '{written}.jpg' has boxes for" in found.problems[0]


@pytest.mark.parametrize("place", ["boxes", "photos/boxes"])
def test_an_ambiguous_name_is_refused_unless_a_copy_settles_it(place, root, tmp_path):
    folder = write_xml(tmp_path / place, {"same": DOG})
    with pytest.raises(UserError, match=r"same\.xml .* any of 'cat/same\.jpg', 'dog/same\.jpg'"):
        read(root, boxes=folder)
    shutil.copy(root / "dog/same.jpg", folder)
    shutil.copy(root / "cat/cat0.jpg", write_xml(folder, {"renamed": CAT}) / "renamed.jpg")
    found = read(root, boxes=folder)
    assert (sorted(drawn_names(found)), found.class_names) == (
        ["cat/cat0.jpg", "dog/same.jpg"],
        ["cat", "dog"],
    )


def test_a_table_of_tags_in_the_folder_of_the_boxes(tmp_path):
    photos = {f"camera{i % 2}/{stem}": own for i, (stem, own) in enumerate(herd(8).items())}
    write_csv(tmp_path / "tags.csv", write_xml(tmp_path, {"camera0/p000": CAT}), photos)
    found = read(tmp_path, boxes=tmp_path)
    assert (found.class_names, drawn(found)) == (["cat", "dog"], {"p000": CAT})


def test_a_boxed_set_in_batches_may_be_its_own_boxes(tmp_path):
    photos = {f"batch{i % 2}/{stem}": own for i, (stem, own) in enumerate(herd(12).items())}
    found = read(write_beside(tmp_path, photos), boxes=tmp_path)
    assert found.class_names == ["cat", "dog"] and any(photo.tags for photo in found.val)
    assert drawn(found) == {stem: own for stem, own in objects(found, found.train).items() if own}


def test_boxes_drawn_on_a_resized_copy(root, tmp_path):
    folder = write_images(tmp_path / "boxes", ["cat1"], (46, 82))
    write(folder / "x.csv", "file,class,x1,y1,x2,y2\ncat1.jpg,cat,6,4,42,34")
    assert drawn(read(root, boxes=folder)) == {"cat1": CAT}
    with pytest.raises(UserError, match=r"which is 64×64, but .* is 41×23"):
        read(root, boxes=write_images(folder, ["cat1"], (64, 64)))


@pytest.mark.parametrize("make", [write_cvat, write_tasks, write_box_table])
def test_boxes_end_in_upright_pixels(make, root, tmp_path):
    pixels, exif = np.zeros(SIZE, np.uint8), Image.Exif()
    pixels[2:17, 3:21], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save(root / "cat/cat1.jpg", "PNG", exif=exif)
    upright = [("cat", decode_upright(root / "cat/cat1.jpg").getbbox())]
    file = tmp_path / {write_cvat: "x.xml", write_tasks: "x.json", write_box_table: "x.csv"}[make]
    for own, size in ((CAT, SIZE), ([("cat", (6, 4, 42, 34))], (46, 82)), (upright, SIZE[::-1])):
        assert drawn(read(root, boxes=make(file, {"cat1": own}, size))) == {"cat1": upright}


def test_numbers_without_names(root, tmp_path):
    folder = write_labels(tmp_path / "boxes", {"cat1": CAT, "dog2": DOG}, ["cat", "dog"])
    assert drawn(read(root, boxes=folder)) == {"cat1": CAT, "dog2": DOG}
    with pytest.raises(UserError, match=r"dog2\.txt, line 1 has the class 0, and no file says"):
        read(root, boxes=write_labels(folder, {"dog2": DOG}, ["dog", "cat"]))
    own = write_yaml(write_labels(write_images(tmp_path / "set", herd(8)), herd(8)))
    assert drawn(read(own, boxes=write_labels(tmp_path / "more", {"p000": DOG}))) == {"p000": DOG}


def test_a_bad_box_costs_its_class_in_that_photo(root, tmp_path):
    photos = {"cat1": [*CAT, *DOG, ("cat", (50, 2, 70, 9))], "dog2": [*DOG, ("dog", None)]}
    found = read(root, boxes=write_xml(tmp_path / "boxes", photos))
    assert drawn(found) == {"cat1": DOG}
    assert "cat1.xml, object 3 (cat): its box from (50, 2) to (70, 9) leaves the" in found.problems[0]
    assert "dog2.xml, object 2 (dog): its box is missing" in found.problems[1]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda f: write_box_table(f / "x.csv", {"cat1": [*CAT, ("dgo", BOX)]}),
            "line 3 has the class 'dgo'",
        ),
        (lambda f: write_box_table(f / "x.csv", {"cat1": [*CAT, ("", BOX)]}), "line 3 has a box and no"),
        (lambda f: write_xml(f, {"cat1": []}), "no usable box"),
        (lambda f: write_xml(f, {"fox": CAT}), "no usable box"),
        (lambda f: write_csv(f / "x.csv", f, DRAWN), "no usable box"),
        (lambda f: write_tasks(f / "x.json", DRAWN, key="predictions").parent, "predictions are not read"),
        (lambda f: write_labelme(write_xml(f, {"cat1": CAT}), {"cat1": DOG}), "different boxes"),
        (lambda f: write(f / "x.zip", ""), "Unpack an archive"),
        (lambda f: f, "data.boxes=.* does not exist"),
    ],
)
def test_a_fault_is_raised_for_training_and_listed_for_checking(make, words, root, tmp_path):
    path = make(tmp_path / "boxes")
    with pytest.raises(UserError, match=words) as error:
        read(root, boxes=path)
    assert str(error.value).replace("\n", " ") in read(root, boxes=path, command="check").problems


def test_one_export_in_two_forms_beside_the_models_own(root, tmp_path):
    folder = write_labelme(write_xml(tmp_path / "boxes", DRAWN), DRAWN)
    write_tasks(folder / "tasks.json", {"cat0": CAT}, key="predictions")
    assert drawn(read(root, boxes=folder)) == DRAWN


def test_a_hold_out_spares_drawn_photos_and_eval_needs_no_file(root, tmp_path):
    plain = read(root)
    spared = write_cvat(tmp_path / "x.xml", {plain.train[0].name[:-4]: CAT})
    assert names(read(root, boxes=spared).val) == names(plain.val)
    file = write_cvat(spared, {photo.name[:-4]: CAT for photo in plain.val})
    first, checkpoint = run_on(root, tmp_path / "run", boxes=file)
    assert (drawn_names(first), len(first.val)) == (names(plain.val), len(plain.val))
    assert drawn_names(read(root, boxes=file, limit=1)) == names(plain.val)
    file.unlink()
    copied = replace(checkpoint, path=tmp_path / "copy.ckpt", trained_on=first.trained_on)
    for run in (checkpoint, copied):
        assert names(read(root, command="eval", checkpoint=run, boxes=file).val) == names(first.val)


def test_a_resumed_run_keeps_its_hold_out(root, tmp_path):
    first, checkpoint = run_on(root, tmp_path / "run")
    file = write_cvat(tmp_path / "x.xml", {part[0].name[:-4]: CAT for part in (first.train, first.val)})
    found = read(root, checkpoint=checkpoint, boxes=file)
    assert (names(found.val), drawn_names(found)) == (names(first.val), names(first.train[:1]))
    assert f"{first.val[0].path} is a validation photo" in found.problems[0]


def test_a_sets_own_annotations_and_its_validation_split(tmp_path):
    write_beside(tmp_path / "set/train", TRAIN)
    root = write_beside(tmp_path / "set/val", {"a": DOG} | VAL).parent
    for path in (root / "train", root):
        found = read(root, boxes=path)
        assert drawn(found) == {stem: own for stem, own in TRAIN.items() if own}
        assert not any(photo.drawn for photo in found.val) and len(found.problems) == 2 * (path == root)
    found = read(root, boxes=root / "train/b.xml")
    assert (drawn(found), len(found.train)) == ({"b": DOG}, 4)
    found = read(root, boxes=write_xml(tmp_path / "boxes", {"a": CAT}))
    assert drawn(found) == {"a": CAT} and "is taken to mean the training photo" in found.problems[0]
    with pytest.raises(UserError, match="no usable box"):
        read(root, boxes=write_labelme(tmp_path / "other/valid", {"a": CAT}))
