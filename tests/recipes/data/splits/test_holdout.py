import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.data.splits.holdout import Holdout, choose_images
from fulgurite.recipes.errors import UserError


@given(st.lists(st.integers(0, 6), min_size=1, max_size=80), st.floats(0.01, 0.99), st.integers(0, 99))
def test_each_class_gives_its_share_and_keeps_an_image(labels, share, seed):
    held = choose_images(np.array(labels), share, seed)
    for label in set(labels):
        size = labels.count(label)
        assert held[np.array(labels) == label].sum() == min(max(1, round(share * size)), size - 1)


def test_the_seed_decides():
    first, again, other = (choose_images(np.arange(90) % 3, 0.2, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Cannot read"),
        ('{"version": 1, "images": "a.png", "fingerprint": ""}', "Cannot read"),
        ('{"version": 2}', "Upgrade"),
    ],
)
def test_a_foreign_split_is_neither_read_nor_overwritten(text, words, tmp_path):
    (tmp_path / "split.json").write_text(text)
    with pytest.raises(UserError, match=words):
        Holdout.load(tmp_path / "split.json")
    with pytest.raises(UserError, match="overwrite"):
        Holdout(["a.png"], "").save(tmp_path)
    assert (tmp_path / "split.json").read_text() == text
