import shutil
from dataclasses import replace

import pytest

from fulgurite.recipes.config.planning import plan
from fulgurite.recipes.errors import UserError

from .sets import (
    BOX,
    TRAIN,
    VAL,
    expected,
    herd,
    names,
    read,
    run_on,
    tags,
    write,
    write_beside,
    write_coco,
    write_csv,
    write_images,
    write_voc,
    xml,
)


def splits(found):
    return names(found.train), names(found.val)


@pytest.mark.parametrize("form", [write_beside, lambda f, photos: write_coco(f / "set.json", f, photos)])
def test_boxes_decide_nothing_about_training(form, tmp_path):
    boxed, bare, broken = (
        read(form(tmp_path / str(i), herd(21, box))) for i, box in enumerate((BOX, None, (9, 9, 1, 1)))
    )
    for other in (bare, broken):
        assert (other.class_names, splits(other)) == (boxed.class_names, splits(boxed))
        assert tags(other, other.train + other.val) == expected(herd(21))
    assert all(photo.truth for photo in boxed.train) and not any(photo.truth for photo in bare.train)


def test_resuming_and_evaluating_keep_the_split(tmp_path):
    root = write_beside(tmp_path / "set", herd(20))
    first, checkpoint = run_on(root, tmp_path / "run", seed=3)
    moved = shutil.copytree(root, tmp_path / "moved")
    lone = replace(checkpoint, path=tmp_path / "copy.ckpt")
    for command in ("train", "eval"):
        for place, run in ((root, checkpoint), (moved, checkpoint), (root, lone)):
            assert splits(read(place, command=command, checkpoint=run, holdout=0.5)) == splits(first)
    write_beside(root, {"new": [("cat", BOX)]})
    assert names(read(root, checkpoint=checkpoint).val) == names(first.val)


def test_evaluating_a_set_with_its_own_splits_holds_nothing_out(tmp_path):
    first, checkpoint = run_on(root := write_voc(tmp_path / "set", train=TRAIN, val=VAL), tmp_path / "run")
    assert splits(read(root, command="eval", checkpoint=checkpoint)) == splits(first)


def test_photos_added_to_a_held_out_group_stay_out(tmp_path):
    root = write_images(tmp_path / "set", [f"{tag}/cam{i}/x" for tag in ("fox", "empty") for i in range(5)])
    first, checkpoint = run_on(root, tmp_path / "run", group_by="folder")
    write_images(root, [new := f"fox/{first.val[0].path.parent.name}/y"])
    assert f"{new}.jpg" in names(read(root, checkpoint=checkpoint, group_by="folder").val)


def test_an_xml_element_may_group(tmp_path):
    for i, (stem, objects) in enumerate(herd(20).items()):
        write(tmp_path / f"{stem}.xml", xml(objects, extra=f"<source><site>s{i // 4}</site></source>"))
    found = read(write_images(tmp_path, herd(20)), group_by="site")
    sites = [int(photo.id[1:]) // 4 for photo in found.val]
    assert sites == sites[:1] * 4


def test_evaluating_another_set_uses_all_of_it_and_the_checkpoints_classes(tmp_path):
    own = write_voc(tmp_path / "own", mine=herd(20))
    saved = {"train_split": "mine", "group_by": None, "images": own / "JPEGImages"}
    first, checkpoint = run_on(own, tmp_path / "run", **saved)
    other = write_csv(tmp_path / "other" / "x.csv", tmp_path / "other", {"p000": [("DOG", None)], "p001": []})
    found = read(other, command="eval", checkpoint=checkpoint, **saved)
    assert (found.train, [photo.tags for photo in found.val]) == ([], [(1,), ()])
    assert found.val[0].path.parent == other.parent
    both = read(own, command="eval", checkpoint=checkpoint, val_root=other, **saved)
    assert [photo.path for photo in both.train + both.val] == [
        photo.path for photo in first.train + found.val
    ]
    write(other, "p000.jpg,dogs")
    with pytest.raises(
        UserError, match=r"line 1 has the class 'dogs', which the checkpoint lacks\. Did you mean dog"
    ):
        read(other, command="eval", checkpoint=checkpoint)


def test_one_photo_in_a_hundred_may_be_unreadable(tmp_path, caplog):
    file = write_csv(tmp_path / "tags.csv", tmp_path, herd(100))
    (tmp_path / "p098.jpg").unlink()
    found = read(file)
    assert (len(found.train + found.val), found.skipped) == (99, [str(tmp_path / "p098.jpg")])
    assert "tags.csv, line 100" in caplog.text
    write(tmp_path / "p099.jpg", "text")
    with pytest.raises(UserError, match="Over 1%"):
        read(file)
    assert len(read(file, command="check").problems) == 2
    assert read(file, limit=5).skipped == []


def test_a_limit_of_no_photos_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.limit"):
        plan("train", ["recipe=wsddn", f"data.root={tmp_path}", "data.limit=0"])


def test_one_class_folder_is_a_set(tmp_path):
    with pytest.raises(UserError, match="one folder is enough"):
        read(write_images(tmp_path / "raccoon", map(str, range(10))))
    found = read(tmp_path)
    assert (found.class_names, len(found.train), len(found.val), found.problems) == (["raccoon"], 8, 2, [])


def test_photos_in_both_splits_are_not_trained_on(tmp_path, caplog):
    found = read(write_voc(tmp_path, train=herd(8) | VAL, val=VAL))
    assert (names(found.train), names(found.val)) == ([f"{stem}.jpg" for stem in herd(8)], ["e.jpg", "f.jpg"])
    assert "Leaving 2 of 10 images out of training" in caplog.text


def test_copies_of_held_out_photos_are_not_trained_on(tmp_path):
    root = write_images(tmp_path, [f"{tag}/{i}" for tag in ("fox", "empty") for i in range(10)])
    for file in list(root.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} (2)"))
    found = read(root)
    train, val = ({photo.path.read_bytes() for photo in part} for part in (found.train, found.val))
    assert val and train.isdisjoint(val) and len(train | val) == 20


def test_a_copied_checkpoint_knows_its_photos_in_a_moved_and_grown_set(tmp_path):
    root = write_images(tmp_path / "set", [f"{tag}/{i}" for tag in ("fox", "empty") for i in range(10)])
    first, checkpoint = run_on(root, tmp_path / "run")
    copied = replace(checkpoint, path=tmp_path / "copy.ckpt", trained_on=first.trained_on)
    moved = write_images(root.rename(tmp_path / "moved"), ["fox/00"])
    for source in (checkpoint, copied):
        assert names(read(moved, command="eval", checkpoint=source).val) == names(first.val)
    whole = read(moved, command="eval", checkpoint=copied, val_root=moved)
    assert sorted(names(whole.val_trained_on)) == sorted(names(first.train)) and len(whole.val) == 21


@pytest.mark.parametrize("name", ["val", "check"])
def test_a_validation_folder_among_the_classes_is_no_class(name, tmp_path):
    write_images(tmp_path, ["cat/a", "cat/b", "dog/c", "dog/d", f"{name}/cat/e", f"{name}/dog/f"])
    found = read(tmp_path, val_root=tmp_path / name)
    assert (found.class_names, len(found.train), len(found.val)) == (["cat", "dog"], 4, 2)
    assert not found.val_trained_on


def test_a_run_without_a_record_trained_on_every_split_of_its_table(tmp_path):
    root = write_csv(tmp_path / "set" / "tags.csv", tmp_path / "set", herd(20))
    first, checkpoint = run_on(root, tmp_path / "run")
    header, *rows = root.read_text().splitlines()
    write(
        root,
        "\n".join([f"{header},split", *(f"{r},{'val' if i < 12 else 'train'}" for i, r in enumerate(rows))]),
    )
    found = read(root, command="eval", checkpoint=checkpoint)
    counted = names(photo for photo in found.val if photo not in found.val_trained_on)
    assert counted == [name for name in names(first.val) if name < "p012"]
