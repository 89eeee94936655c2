from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fulgurite.recipes.wsddn.annotations.partition import choose_photos

PHOTO = st.tuples(st.frozensets(st.sampled_from("abcde"), max_size=3), st.sampled_from([None, *"uvwxyz"]))


@settings(max_examples=100)
@given(st.lists(PHOTO, min_size=1, max_size=60), st.floats(0.01, 0.99), st.integers(0, 99))
def test_groups_stay_whole_and_every_class_keeps_a_training_photo(photos, share, seed):
    tags, groups = zip(*photos, strict=True)
    held = choose_photos(tags, groups, share, seed)
    train, val = ([photo for photo, out in zip(photos, held, strict=True) if out == side] for side in (0, 1))
    assert {tag for tags, _ in train for tag in tags} == set().union(*tags)
    assert {group for _, group in train} & {group for _, group in val} <= {None}


@given(st.integers(0, 99))
def test_each_class_gives_about_its_share(seed):
    sizes = {"a": 200, "ab": 50, "c": 20, "cd": 2, "": 30}
    tags = [frozenset(kind) for kind, size in sizes.items() for _ in range(size)]
    held = choose_photos(tags, [None] * len(tags), 0.2, seed)
    counts = Counter(tag for index in np.flatnonzero(held) for tag in tags[index] or [""])
    assert (held.sum(), counts["b"], counts["c"], counts["d"], counts[""]) == (60, 10, 4, 1, 6)


def test_the_seed_decides():
    tags, groups = [frozenset("ab"[i % 2]) for i in range(90)], [str(i // 3) for i in range(90)]
    first, again, other = (choose_photos(tags, groups, 0.2, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert sum(first) == 18
