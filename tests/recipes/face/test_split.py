from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.data.sources.files import ImageFiles
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.pairs import Pair
from fulgurite.recipes.face.split import Split, choose_identities


def files_with(sizes):
    names = ((f"{who}/{photo}.png", str(who)) for who, size in enumerate(sizes) for photo in range(size))
    return ImageFiles(Path("faces"), names)


@given(st.lists(st.integers(1, 3), min_size=2, max_size=30), st.floats(0.01, 0.99))
def test_both_sides_stay_usable(sizes, share):
    sizes = [*sizes, 2, 2]
    chosen = choose_identities(files_with(sizes), share, seed=0)
    assert 2 <= len(chosen) <= len(sizes) - 2
    assert any(sizes[int(name)] > 1 for name in chosen)


def test_the_share_is_seeded_and_capped():
    files = files_with([1, 2] * 50)
    assert len(choose_identities(files, 0.1, 0)) == 10
    assert (
        choose_identities(files, 0.1, 0)
        == choose_identities(files, 0.1, 0)
        != choose_identities(files, 0.1, 1)
    )
    assert len(choose_identities(files_with([2] * 4000), 0.5, 0)) == 1000
    assert len(choose_identities(files_with([500] * 100), 0.5, 0)) == 40


@pytest.mark.parametrize(
    ("sizes", "share", "message"),
    [([5] * 3, 0.1, "has 3 identities"), ([1] * 9, 0.1, "0 of them"), ([5] * 9, 10, "data.holdout")],
)
def test_impossible_splits(sizes, share, message):
    with pytest.raises(UserError, match=message):
        choose_identities(files_with(sizes), share, 0)


def test_version_1_files_open(tmp_path):
    (tmp_path / "split.json").write_text(
        '{"version": 1, "identities": ["é"], "pairs": [["a", "b", true]]}', "utf-8"
    )
    assert Split.load(tmp_path / "split.json") == Split(["é"], [Pair("a", "b", True)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "Upgrade"),
        ('{"vers', "Cannot read"),
        ('{"version": 1, "identities": 3, "pairs": []}', "type"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "split.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Split.load(tmp_path / "split.json")
