import unicodedata

import pytest

from fulgurite.recipes.data.sources.image_names import aliases, locate, normalize


def test_aliases_come_closest_first():
    assert list(aliases("a/07.JPG")) == ["a/07.JPG", "a/07", "a/7", "07.JPG", "07", "7"]
    assert list(aliases("a/b/v1.2.png", depths=[2])) == ["b/v1.2.png", "b/v1.2"]


@pytest.mark.parametrize("name", ["Zoë/1.jpg", ".\\Zoe\u0308\\1.jpg", "../../Zoë//1.jpg"])
def test_spellings_of_a_path_are_one(name):
    assert normalize(name) == "Zo\xeb/1.jpg"


def test_the_first_folder_that_has_a_name_gives_it(tmp_path):
    folders, stored = [tmp_path / name for name in "abc"], unicodedata.normalize("NFD", "Zoë.jpg")
    for folder in folders[1:]:
        folder.mkdir()
        (folder / stored).touch()
    assert (tmp_path / "b" / stored).samefile(locate(folders, "Zo\xeb.jpg"))
    assert locate(folders, "Al.jpg") is None
