"""The forms in which a dataset's item may hold an image file."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .decode import UnreadableImageError
from .screening import ScreenedImage, screen_image

MAX_FILE_BYTES = 2**31

ImageFile = bytes | bytearray | memoryview | Tensor | np.ndarray | ScreenedImage


class FileBytes(bytes):
    """A file's bytes that know its path. They are empty if it could not be read."""

    path = ""
    problem = ""
    screened: ScreenedImage | None = None


def read_file(path: str) -> FileBytes:
    """Read a whole file. A failure shows only when it is screened, so that it cannot fail a batch."""
    try:
        with open(path, "rb", buffering=0) as stream:  # noqa: PTH123 (quicker)
            if (size := os.fstat(stream.fileno()).st_size) > MAX_FILE_BYTES:
                raise OSError(f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
            data = stream.read(size)  # one system call, where readall makes four
            file = FileBytes(data if 0 < size == len(data) else data + stream.readall())
    except OSError as error:
        file = FileBytes()
        file.problem = error.strerror or str(error)
    file.path = path
    return file


def is_byte_array(value: Any) -> bool:
    """Whether it is what torchvision's ``read_file`` or numpy's ``fromfile`` gives."""
    if isinstance(value, Tensor):
        return value.dtype == torch.uint8 and value.ndim == 1
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1


def is_file_content(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview) or is_byte_array(value)


def screen_file(file: ImageFile, name: str = "") -> ScreenedImage:
    """Screen a file in any form. Its own path wins over ``name``. Raises ``UnreadableImageError``."""
    if isinstance(file, FileBytes):
        if file.problem:
            raise UnreadableImageError(file.problem)
        return file.screened or screen_image(file, file.path)
    if isinstance(file, ScreenedImage):
        return file
    if not is_file_content(file):
        found = type(file).__name__
        found += f" of {file.dtype} {list(file.shape)}" if isinstance(file, Tensor | np.ndarray) else ""
        raise TypeError(
            f"A file must be bytes, as from Path.read_bytes(), or a 1-D uint8 tensor, but is a {found}."
        )
    return screen_image(bytes(file.numpy(force=True) if isinstance(file, Tensor) else file), name)
