"""Read and write verification ``.bin`` files: a pickle of 2N encoded images and N flags.

Pair i is images 2i and 2i + 1.
"""

import copy
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...data.images.resized import decode_image
from ...data.lfs import refuse_lfs_pointer
from ...data.safe_pickle import load_pickle
from ...data.sources.files import ImageFiles
from ...errors import UserError
from ...settings import Fit
from ...system.output_folder import atomic_write

_FORM = "A verification .bin is a pickle of two lists: 2N encoded images, and N flags that say 'same'."
_PICKLE_STARTS = (b"\x80", b"(", b"]", b"c")


class ForeignBinError(UserError):
    """The file never was a verification set. Many programs call their files ``.bin``."""


class BinImages(ImageFiles):
    """The distinct images of a ``.bin``, still encoded, in one buffer. They have no identities.

    Args:
        file: Where they came from.
        images: Each one's bytes.
        places: Where each first stands among the file's 2N, ``[len(images)]``.
    """

    def __init__(self, file: Path, images: Sequence[bytes], places: np.ndarray) -> None:
        super().__init__(file.parent, ())
        self.file, self.class_names, self.labels = file, [file.name], np.zeros(len(images), np.int64)
        lengths = np.array([len(image) for image in images], np.int64)
        self._buffer = b"".join(images)
        self._table = np.stack([lengths.cumsum() - lengths, lengths.cumsum(), places], axis=1)

    @property
    def packed_in(self) -> Path:
        return self.file

    def name(self, index: int) -> str:
        pair, side = divmod(int(self._table[index, 2]), 2)
        return f"{self.file.name}, pair {pair + 1}, {('first', 'second')[side]} image"

    def encoded(self, index: int) -> bytes:
        start, stop, _ = self._table[index]
        return self._buffer[start:stop]

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        return decode_image(io.BytesIO(self.encoded(index)), size, fit)

    def select(self, mask: np.ndarray) -> "BinImages":
        kept = copy.copy(self)
        kept.labels, kept._table = self.labels[mask], self._table[mask]
        return kept


@dataclass(frozen=True)
class Bin:
    """``pairs`` of indices into ``images``, int64 ``[N, 2]``, and which are the ``same``, bool ``[N]``."""

    images: BinImages
    pairs: np.ndarray
    same: np.ndarray


def read_bin(file: Path) -> Bin:
    """Read a ``.bin``, keeping once each image that several pairs use.

    Raises:
        ForeignBinError: The file is something else.
        UserError: It is damaged, or names code to run.
    """
    images, flags = _two_lists(file)
    if len(images) != 2 * len(flags) or not flags:
        raise UserError(f"{file} holds {len(images):,} images and {len(flags):,} flags.\n{_FORM}")
    same = np.array([_outcome(file, pair, flag) for pair, flag in enumerate(flags)])
    distinct: dict[bytes, int] = {}
    of_object: dict[int, int] = {}  # a pickle may name one large array a million times
    for place, image in enumerate(images):
        if id(image) not in of_object:
            of_object[id(image)] = distinct.setdefault(_encoded(file, place // 2, image), len(distinct))
    numbers = np.array([of_object[id(image)] for image in images], np.int64)
    places = np.unique(numbers, return_index=True)[1]
    return Bin(BinImages(file, list(distinct), places), numbers.reshape(-1, 2), same)


def write_bin(path: Path, images: Sequence[bytes], same: Sequence[bool]) -> None:
    """Write 2N encoded images and N flags as plain lists, which any Python 3 loads without NumPy."""
    first: dict[bytes, bytes] = {}  # pickle stores an object once, however often it is listed
    listed = [first.setdefault(image, image) for image in images]
    with atomic_write(path) as file:
        pickle.dump((listed, [bool(flag) for flag in same]), file, protocol=4)


def _two_lists(file: Path) -> tuple[list[Any], list[Any]]:
    refuse_lfs_pointer(file)
    try:
        with file.open("rb") as stream:
            content = load_pickle(file) if stream.read(1) in _PICKLE_STARTS else None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    if not (isinstance(content, list | tuple) and len(content) == 2 and all(map(_is_list, content))):
        raise ForeignBinError(f"{file} is not a verification set.\n{_FORM}")
    return list(content[0]), list(content[1])


def _is_list(value: object) -> bool:
    if isinstance(value, np.ndarray):  # one of no size can claim any number of rows
        return value.ndim > 0 and value.nbytes >= len(value)
    return isinstance(value, list | tuple)


def _outcome(file: Path, pair: int, flag: Any) -> bool:
    if isinstance(flag, np.ndarray | np.generic) and flag.size == 1:
        flag = flag.item()
    if not isinstance(flag, int | float) or flag not in (0, 1):
        raise UserError(f"{file}, pair {pair + 1}: its flag is not true or false, 1 or 0.\n{_FORM}")
    return bool(flag)


def _encoded(file: Path, pair: int, image: Any) -> bytes:
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size in image.shape:
        return image.tobytes()
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    found = f"{image.dtype} array of {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
    raise UserError(f"{file}, pair {pair + 1}: a {found} stands for a JPEG's or PNG's bytes.\n{_FORM}")
