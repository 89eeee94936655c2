"""Files named ``.bin`` that nobody asked for."""

import pickle

import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.validation.bin_search import bins_beside, named_bins, read_found

from ...data.folders import write_image, write_lfs_pointer


@pytest.mark.parametrize("root", ["faces", "list.txt"])
def test_only_a_sound_set_in_the_parent_folder_is_taken(tmp_path, root):
    image = write_image(tmp_path / "faces/al/1.png").read_bytes()
    (tmp_path / "list.txt").touch()
    contents = {
        "sound": ([image] * 4, [True, False]),
        "one_outcome": ([image] * 4, [True, True]),
        "broken_image": ([image] * 3 + [image[:30]], [True, False]),
        "labelled_images": ([image] * 3, [0, 1, 2]),
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.bin").write_bytes(pickle.dumps(content))
    (tmp_path / "cut.bin").write_bytes(pickle.dumps(contents["sound"])[:-9])
    write_lfs_pointer(tmp_path / "pytorch_model.bin")
    assert [file.stem for file, origin in bins_beside(tmp_path / root) if read_found(file, origin)] == [
        "sound"
    ]


@pytest.mark.parametrize("name", ["lfw.bin", "."])
def test_a_named_file_that_git_lfs_has_not_fetched(tmp_path, name):
    write_lfs_pointer(tmp_path / "lfw.bin")
    with pytest.raises(UserError, match="git lfs pull"):
        read_found(*named_bins(str(tmp_path / name), None)[0])
