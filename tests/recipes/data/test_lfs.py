"""A clone made without Git LFS."""

import pytest

from fulgurite.data.lfs import is_lfs_pointer
from fulgurite.recipes.data.lfs import refuse_lfs_pointer
from fulgurite.recipes.errors import UserError

from .folders import write_image, write_lfs_pointer


def test_a_pointer_is_known_by_its_path_or_bytes(tmp_path):
    pointer = write_lfs_pointer(tmp_path / "model.ckpt")
    assert is_lfs_pointer(pointer.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(UserError, match=r"model\.ckpt.*git lfs pull"):
        refuse_lfs_pointer(pointer)
    assert not any(map(is_lfs_pointer, (write_image(tmp_path / "a.png"), tmp_path, tmp_path / "gone", b"")))
