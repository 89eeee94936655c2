import pytest

from fulgurite.recipes.errors import UserError

from .sets import BOX, CLASSES, TRAIN, VAL, herd, read, tags, write, write_images
from .tools import objects, shares, write_labels, write_names, write_yaml

SPLITS = {"train": TRAIN, "val": VAL}


def lay_out(root, images="images/{}", labels="labels/{}"):
    for split, photos in SPLITS.items():
        write_images(root / images.format(split), photos)
        write_labels(root / labels.format(split), photos)
    return root


def with_lists(root, line):
    for split, photos in SPLITS.items():
        write(root / f"{split}.txt", "\r\n".join(line.format(split, stem) for stem in photos))
    return root


USUAL, ROBOFLOW = "train: images/train\nval: images/val", ("{}/images", "{}/labels")
LAYOUTS = {
    "file": lambda r: write_yaml(lay_out(r), USUAL),
    "folder": lambda r: write_yaml(lay_out(r), f"path: /home/someone/set\n{USUAL}\ntest:").parent,
    "unpacked": lambda r: write_yaml(lay_out(r / "set"), USUAL).parents[1],
    "yaml elsewhere": lambda r: write_yaml(r / "cfg", f"path: {lay_out(r / 'set')}\n{USUAL}"),
    "windows": lambda r: write_yaml(lay_out(r), "train: C:\\set\\images\\train\nval: [images\\val]"),
    "names alone": lambda r: write_yaml(lay_out(r)),
    "roboflow": lambda r: (
        write_yaml(
            lay_out(r, *ROBOFLOW), "train: ../train/images\nval: ../val/images\ntest: ../test/images"
        ).parent
    ),
    "split folders named": lambda r: write_yaml(lay_out(r, *ROBOFLOW), "train: train\nval: val"),
    "lists": lambda r: write_yaml(
        with_lists(lay_out(r), "data/images/{}/{}.jpg"), "path: .\ntrain: train.txt\nval: val.txt"
    ),
    "classes.txt": lambda r: write_names(lay_out(r) / "classes.txt").parent,
    "classes.txt given": lambda r: write_names(lay_out(r) / "classes.txt"),
    "split folders": lambda r: write_names(lay_out(r, *ROBOFLOW) / "classes.txt").parent,
    "beside": lambda r: write_names(lay_out(r, "{}", "{}") / "classes.txt").parent,
    "darknet": lambda r: (
        write_names(with_lists(lay_out(r, "obj", "obj"), "data/obj/{1}.jpg") / "obj.names").parent
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_set(layout, tmp_path):
    found = read(LAYOUTS[layout](tmp_path / "Bilder, ü [1]"))
    assert (found.class_names, found.problems) == (CLASSES, [])
    assert (objects(found, found.train), objects(found, found.val)) == (TRAIN, VAL)


@pytest.mark.parametrize("part", ["data.yaml", "images/val", "labels/val", "val.txt", "."])
def test_any_part_may_be_the_val_root(part, tmp_path):
    write_yaml(other := with_lists(lay_out(tmp_path / "b"), "./images/{}/{}.jpg"), USUAL)
    found = read(write_images(tmp_path / "a", [f"{name}/x" for name in CLASSES]), val_root=other / part)
    assert objects(found, found.val) == VAL


def test_one_piece_with_other_files_and_unused_classes(tmp_path):
    write_labels(write_images(tmp_path / "images", herd(8)).parent / "labels", herd(8) | {"gone": VAL["e"]})
    write_names(tmp_path / "labels" / "classes.txt")
    write(tmp_path / "notes.json", '{"categories": []}')
    found = read(tmp_path)
    assert (found.class_names, objects(found, found.train + found.val)) == (["cat", "dog"], herd(8))
    (problem,) = found.problems
    assert "gone.txt is not used: there is no such image" in problem


def test_a_validation_split_that_repeats_training_gives_way_to_a_hold_out(tmp_path):
    write_labels(write_images(tmp_path / "images", herd(20)).parent / "labels", herd(20))
    found = read(write_yaml(tmp_path, "train: images\nval: images"))
    assert (len(found.train), len(found.val), found.val_trained_on) == (16, 4, frozenset())


def test_labels_without_their_photos_take_data_images(tmp_path):
    write_labels(tmp_path / "set" / "labels", {f"0a1b2c3d__4e5f6a7b-{s}": o for s, o in herd(8).items()})
    found = read(write_names(tmp_path / "set" / "classes.txt"), images=write_images(tmp_path / "a", herd(8)))
    assert objects(found, found.train + found.val) == {stem: own for stem, own in herd(8).items() if own}
    assert "2 images" in found.problems[0]


def test_names_stay_text_and_numbers_stand_in_for_none(tmp_path):
    found = read(lay_out(tmp_path))
    assert found.class_names == ["0", "1", "2"] and "Put a classes.txt there" in found.problems[0]
    found = read(write(tmp_path / "set.yml", f"{USUAL}\nnames:\n  2: no\n  1: 010\n  0: on"))
    assert tags(found, found.train) == {"a": ["no", "on"], "b": ["010"], "c": [], "d": ["no"]}


X1, Y1, X2, Y2 = shares(BOX)
ROW = f"{(X1 + X2) / 2} {(Y1 + Y2) / 2} {X2 - X1} {Y2 - Y1}"


@pytest.mark.parametrize(
    ("text", "more"),
    [
        (f"\ufeff\r\n1.0\t{ROW} 0.9 \r\n\r\n", ""),
        (f"1 {ROW}".replace(".", ","), ""),
        (f"1 {ROW}".replace(" ", ","), ""),
        (f"1 {X2} {Y1} {X1} {Y2} {X1} {Y1}", ""),
        (f"1 {ROW} 0.9 0.9 0.1 0.1", "kpt_shape: [2, 2]"),
    ],
)
def test_rows(text, more, tmp_path):
    write(lay_out(tmp_path) / "labels/val/e.txt", text)
    found = read(write_yaml(tmp_path, f"{USUAL}\n{more}"))
    assert objects(found, found.val) == VAL


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "labels/val/e.txt",
            f"1 {ROW}\n3 {ROW}",
            "e.txt, line 2 has the class 3, but .*data.yaml names only 0 to 2",
        ),
        ("labels/val/e.txt", "1 12 9 18 15", "e.txt, line 1 has 18, which seems to be in pixels"),
        ("labels/val/e.txt", "1 0.5 0.5 0.1", "e.txt, line 1 is '1 0.5 0.5 0.1'"),
        ("labels/val/e.txt", f"dog {ROW}", "a class's number"),
        ("data.yaml", "names: [cat", "data.yaml is not YAML.*line 1"),
        ("data.yaml", USUAL, "data.yaml has no names"),
        ("data.yaml", "names: cat, dog", "not a list"),
        ("data.yaml", "train: photos/mine\nnames: [a]", "has train: photos/mine, which is not in"),
    ],
)
def test_faults_are_named(name, text, words, tmp_path):
    root = write_yaml(lay_out(tmp_path), USUAL)
    write(tmp_path / name, text)
    with pytest.raises(UserError, match=words):
        read(root)


def test_a_box_outside_its_photo_is_named_by_its_line(tmp_path):
    write(lay_out(tmp_path) / "labels/val/e.txt", f"1 {ROW}\n\n2 1.2 0.5 0.2 0.2")
    (problem,) = read(write_yaml(tmp_path, USUAL)).problems
    assert "e.txt, line 3 (cat): its box" in problem and "leaves the 41×23 photo" in problem
