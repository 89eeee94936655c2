"""The few lines of text that stand in for a large file in a clone made without Git LFS."""

import os
import re
from contextlib import suppress
from pathlib import Path

LFS_POINTER = (
    "it is a Git LFS pointer, not the file itself. Fetch the file with 'git lfs install' and "
    "'git lfs pull' in its repository, or download it from the repository's web page"
)
POINTER_BYTES = 1024  # Git LFS keeps a pointer below this size
_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/v\d+\r?\n")


def is_lfs_pointer(file: str | os.PathLike[str] | bytes) -> bool:
    """Whether a file, given by its path or its first bytes, is a pointer. One that cannot be read is not."""
    if isinstance(file, bytes):
        return bool(_POINTER.match(file))
    with suppress(OSError):
        if Path(file).is_file():  # reading a pipe would use it up
            with Path(file).open("rb") as stream:
                return is_lfs_pointer(stream.read(POINTER_BYTES))
    return False
