"""A label list whose rows say which split they are in."""

import pytest

from fulgurite.recipes.data.sources.layouts import existing_path, find_images, find_splits
from fulgurite.recipes.errors import UserError

from ..folders import write_image


@pytest.fixture
def read(tmp_path):
    def read(title, cells):
        rows = [f"{write_image(tmp_path / f'{i}.png').name},cat,{cell}" for i, cell in enumerate(cells)]
        (tmp_path / "list.csv").write_text("\n".join(["Our pets", f"path,label,{title}", *rows]))
        parts = (part and find_images(part) for part in find_splits(tmp_path / "list.csv"))
        return [files and [int(files.name(i)[0]) for i in range(len(files))] for files in parts]

    return read


@pytest.mark.parametrize(
    ("title", "cells", "parts"),
    [
        ("is_valid", ["False", "True", ""], [[0, 2], [1]]),
        ("Is Train", "101", [[0, 2], [1]]),
        ("split", ["Train", "test", "valid"], [[0], [2]]),
        ("Usage", ["test", "Training"], [[1], [0]]),
        ("split", ["test", "test"], [None, [0, 1]]),
        ("split", ["train", "train"], [[0, 1], None]),
        ("train_test_split", ["PublicTest", "Training"], [[1], [0]]),
        ("val", "FT", [[0], [1]]),
        ("train", "101", [[0, 2], [1]]),
        ("is_valid", "111", [[0, 1, 2], None]),
        ("test", ["PCR", "smear"], [[0, 1], None]),
        ("stage", ["kitten", "adult"], [[0, 1], None]),
        ("Confidence", ["1", "0", "0.0", "0.9"], [[0, 3], None]),
    ],
)
def test_rows_go_to_their_splits(read, title, cells, parts):
    assert read(title, cells) == parts


@pytest.mark.parametrize(
    ("title", "cells"),
    [("split", "01"), ("set", ["train", "val", "spare"]), ("is_valid", ["1", "0", "maybe"])],
)
def test_an_unknown_split_is_refused(read, title, cells):
    with pytest.raises(UserError, match=r"line \d (is in the split|has 'maybe' under)"):
        read(title, cells)


def test_valid_on_most_rows_may_mean_usable(read):
    with pytest.raises(UserError, match="validation, or usable"):
        read("is_valid", "11101")
    assert read("validation", "11101") == [[3], [0, 1, 2, 4]]


def test_a_split_can_be_given_as_messages_name_it(read, tmp_path):
    read("split", ["train", "val", "test"])
    part, other = find_splits(existing_path(f"{tmp_path}/list.csv#test", "data.root"))
    files = find_images(part)
    assert (len(files), files.name(0), other) == (1, "2.png", None)


def test_a_split_is_no_label(tmp_path):
    (tmp_path / "list.csv").write_text("file,is_valid\na.png,0\nb.png,1")
    with pytest.raises(UserError, match="tells the split"):
        find_images(tmp_path / "list.csv")
