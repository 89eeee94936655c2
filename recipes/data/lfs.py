"""Refuse a Git LFS pointer where a file is wanted."""

import os

from fulgurite.data.lfs import LFS_POINTER, is_lfs_pointer

from ..errors import UserError


def refuse_lfs_pointer(file: str | os.PathLike[str]) -> None:
    """Raise a ``UserError`` that says how to fetch ``file``, if it is a pointer."""
    if is_lfs_pointer(file):
        raise UserError(f"Cannot read {file}: {LFS_POINTER}.")
