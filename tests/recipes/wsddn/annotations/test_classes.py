import pytest

from fulgurite.recipes.errors import UserError

from .sets import BOX, read, run_on, write, write_beside, write_csv, write_images


def tagged(*labels):
    return {f"p{i}": [(labels[i % len(labels)], BOX)] for i in range(4 * len(labels))}


@pytest.fixture(params=["csv", "xml"])
def write_set(request):
    if request.param == "xml":
        return write_beside
    return lambda folder, photos: write_csv(folder / "tags.csv", folder, photos)


def classes_of(found):
    photos = sorted(found.train + found.val, key=lambda photo: int(photo.path.stem[1:]))
    return [found.class_names[photo.tags[0]] for photo in photos]


def test_spellings_of_one_label_are_one_class(tmp_path, write_set):
    found = read(write_set(tmp_path, tagged("cr\xe8me", "cre\u0300me", "Tea", "tea")))
    assert classes_of(found) == ["cr\xe8me", "cr\xe8me", "tea", "tea"] * 4


def test_letters_keep_their_case(tmp_path, write_set):
    root = write_set(tmp_path / "set", tagged(*"AaBb"))
    found, checkpoint = run_on(root, tmp_path / "run")
    assert classes_of(found) == list("AaBb") * 4
    assert classes_of(read(root, checkpoint=checkpoint)) == list("AaBb") * 4


def test_unclear_spellings_are_asked_about_and_listed_by_check(tmp_path, write_set):
    root = write_set(tmp_path, tagged("Co", "CO"))
    with pytest.raises(UserError, match="may or may not be one class"):
        read(root)
    assert sum("may or may not" in problem for problem in read(root, command="check").problems) == 1


def test_validation_labels_take_the_training_spelling(tmp_path, write_set):
    root = write_set(tmp_path / "a", tagged("cr\xe8me", "Tea"))
    found = read(root, val_root=write_set(tmp_path / "b", tagged("TEA", "Cre\u0300me")))
    assert found.class_names == ["cr\xe8me", "Tea"]
    assert {int(photo.path.stem[1:]) % 2: photo.tags for photo in found.val} == {0: (1,), 1: (0,)}


def test_two_folders_are_two_classes(tmp_path):
    write_images(tmp_path, [f"{name}/{i}" for name in ("Polish", "polish") for i in range(4)])
    if len(list(tmp_path.iterdir())) == 1:
        pytest.skip("This file system ignores case.")
    assert read(tmp_path).class_names == ["Polish", "polish"]


def write_lines(root, *folders):
    return write_images(root, [f"{folder}/line{i % 2}/{i}" for folder in folders for i in range(4)])


def test_a_class_called_train_beside_a_test_folder(tmp_path):
    write_lines(tmp_path, "bus", "car", "train")
    (tmp_path / "test").mkdir()
    assert read(tmp_path).class_names == ["bus", "car", "train"]
    write_images(tmp_path / "test", "x")
    with pytest.raises(UserError, match="train could be a split, or a class as 'bus', 'car' are"):
        read(tmp_path)


def test_a_training_split_beside_other_folders_is_no_class(tmp_path):
    write(write_lines(tmp_path / "a", "train") / "docs" / "notes.md", "")
    assert read(tmp_path / "a").class_names == ["line0", "line1"]
    write_csv(tmp_path / "b" / "train" / "tags.csv", tmp_path / "b" / "train", tagged("cat", "dog"))
    assert read(write_lines(tmp_path / "b", "new")).class_names == ["cat", "dog"]
