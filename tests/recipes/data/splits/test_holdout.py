import pytest

from fulgurite.recipes.data.splits.holdout import Holdout
from fulgurite.recipes.errors import UserError

BY_IMAGE = Holdout(["a.png"], "f00d"), '{"version": 1, "images": ["a.png"], "fingerprint": "f00d"}\n'
BY_IDENTITY = (
    Holdout(identities=["é"], pairs=[("a", "b", True)]),
    '{"version": 1, "identities": ["\\u00e9"], "pairs": [["a", "b", true]]}\n',
)


@pytest.mark.parametrize(("holdout", "text"), [BY_IMAGE, BY_IDENTITY])
def test_version_1_files_are_read_and_written(holdout, text, tmp_path):
    (file := tmp_path / "split.json").write_text(text)
    assert Holdout.load(file, by_identity=bool(holdout.identities)) == holdout
    holdout.save(tmp_path)
    assert file.read_text() == text
    assert [pairs.read_text() for pairs in tmp_path.glob("pairs.txt")] == ["a\tb\t1\n"] * len(holdout.pairs)


@pytest.mark.parametrize(
    ("holdout", "text", "words"),
    [
        (BY_IMAGE[0], "", "Cannot read"),
        (BY_IMAGE[0], '{"version": 1, "images": "a.png", "fingerprint": ""}', "wrong type"),
        (BY_IMAGE[0], '{"version": 2}', "Upgrade"),
        (BY_IMAGE[0], BY_IDENTITY[1], "Cannot read"),
        (BY_IDENTITY[0], '{"vers', "Cannot read"),
        (BY_IDENTITY[0], '{"version": 1, "identities": 3, "pairs": []}', "wrong type"),
        (BY_IDENTITY[0], '{"version": 1, "identities": ["a"], "pairs": [["a", "b"]]}', "wrong type"),
    ],
)
def test_a_foreign_split_is_neither_read_nor_overwritten(holdout, text, words, tmp_path):
    (file := tmp_path / "split.json").write_text(text)
    with pytest.raises(UserError, match=words):
        Holdout.load(file, by_identity=bool(holdout.identities))
    with pytest.raises(UserError, match="overwrite"):
        holdout.save(tmp_path)
    assert file.read_text() == text
