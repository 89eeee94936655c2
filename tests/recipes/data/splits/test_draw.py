from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fulgurite.recipes.data.sources.files import ImageFiles
from fulgurite.recipes.data.splits.draw import choose_groups, choose_identities, choose_images
from fulgurite.recipes.errors import UserError


def test_a_seed_draws_what_it_drew_in_earlier_releases():
    files = ImageFiles(Path("set"), ((f"{i}.png", str(i % 12)) for i in range(30)))
    tags, groups = [frozenset("abc"[i % 3 : i % 4]) for i in range(30)], [str(i // 2) for i in range(30)]
    assert np.flatnonzero(choose_images(files.labels % 3, 0.2, 7)).tolist() == [2, 7, 12, 16, 18, 26]
    assert np.flatnonzero(choose_identities(files, 0.2, 7)).tolist() == [4, 6, 16, 18, 28]
    assert np.flatnonzero(choose_groups(tags, groups, 0.2, 7)).tolist() == [6, 7, 12, 13, 20, 21]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=80), st.floats(0.01, 0.99), st.integers(0, 99))
def test_each_class_gives_its_share_and_keeps_an_image(labels, share, seed):
    held = choose_images(np.array(labels), share, seed)
    for label in set(labels):
        size = labels.count(label)
        assert held[np.array(labels) == label].sum() == min(max(1, round(share * size)), size - 1)


def test_the_seed_decides_the_images():
    first, again, other = (choose_images(np.arange(90) % 3, 0.2, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def files_with(sizes):
    names = ((f"{who}/{photo}.png", str(who)) for who, size in enumerate(sizes) for photo in range(size))
    return ImageFiles(Path("faces"), names)


def identities(files, share, seed):
    return {files.class_names[label] for label in files.labels[choose_identities(files, share, seed)]}


@given(st.lists(st.integers(1, 3), min_size=2, max_size=30), st.floats(0.01, 0.99))
def test_both_sides_stay_usable(sizes, share):
    sizes = [*sizes, 2, 2]
    chosen = identities(files_with(sizes), share, seed=0)
    assert 2 <= len(chosen) <= len(sizes) - 2
    assert any(sizes[int(name)] > 1 for name in chosen)


def test_the_share_is_seeded_and_capped():
    files = files_with([1, 2] * 50)
    assert len(identities(files, 0.1, 0)) == 10
    assert identities(files, 0.1, 0) == identities(files, 0.1, 0) != identities(files, 0.1, 1)
    assert len(identities(files_with([2] * 4000), 0.5, 0)) == 1000
    assert len(identities(files_with([500] * 100), 0.5, 0)) == 40


@pytest.mark.parametrize(
    ("sizes", "share", "message"),
    [([5] * 3, 0.1, "has 3 identities"), ([1] * 9, 0.1, "0 of them"), ([5] * 9, 10, "data.holdout")],
)
def test_impossible_splits(sizes, share, message):
    with pytest.raises(UserError, match=message):
        identities(files_with(sizes), share, 0)


PHOTO = st.tuples(st.frozensets(st.sampled_from("abcde"), max_size=3), st.sampled_from([None, *"uvwxyz"]))


@settings(max_examples=100)
@given(st.lists(PHOTO, min_size=1, max_size=60), st.floats(0.01, 0.99), st.integers(0, 99))
def test_groups_stay_whole_and_every_class_keeps_a_training_photo(photos, share, seed):
    tags, groups = zip(*photos, strict=True)
    held = choose_groups(tags, groups, share, seed)
    train, val = ([photo for photo, out in zip(photos, held, strict=True) if out == side] for side in (0, 1))
    assert {tag for tags, _ in train for tag in tags} == set().union(*tags)
    assert {group for _, group in train} & {group for _, group in val} <= {None}


@given(st.integers(0, 99))
def test_each_class_gives_about_its_share(seed):
    sizes = {"a": 200, "ab": 50, "c": 20, "cd": 2, "": 30}
    tags = [frozenset(kind) for kind, size in sizes.items() for _ in range(size)]
    held = choose_groups(tags, [None] * len(tags), 0.2, seed)
    counts = Counter(tag for index in np.flatnonzero(held) for tag in tags[index] or [""])
    assert (held.sum(), counts["b"], counts["c"], counts["d"], counts[""]) == (60, 10, 4, 1, 6)


def test_the_seed_decides_the_groups():
    tags, groups = [frozenset("ab"[i % 2]) for i in range(90)], [str(i // 3) for i in range(90)]
    first, again, other = (choose_groups(tags, groups, 0.2, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert sum(first) == 18
