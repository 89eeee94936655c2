"""An index of labelled image files, small enough to hand to every loader worker."""

import os
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError

from ...settings import Fit
from ..images.resized import decode_image


def sorted_classes(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name))


class ImageFiles:
    """Image files under one folder, each with a class.

    The names lie in one buffer. A list of strings would be copied page by page into every forked
    worker, as reading a string writes to its reference count.

    Args:
        folder: Where relative names start.
        entries: Each file's name, with forward slashes, and its class's name.

    Attributes:
        class_names: Sorted, numbers by their value.
        labels: Index of each file's class in ``class_names``, int64 ``[N]``.
        names_are_indices: The names only number the images, so another set has the same ones.
    """

    names_are_indices = False

    def __init__(self, folder: Path, entries: Iterable[tuple[str, str]]) -> None:
        self.folder = folder
        self._text = bytearray()
        self._offsets = array("q", [0])
        arrival: dict[str, int] = {}
        labels = array("q")
        for name, class_name in entries:
            self._text += os.fsencode(name)
            self._offsets.append(len(self._text))
            labels.append(arrival.setdefault(class_name, len(arrival)))
        self.class_names = sorted_classes(arrival)
        self.labels = np.argsort([arrival[name] for name in self.class_names])[np.asarray(labels)]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def packed_in(self) -> Path | None:
        """The one file that holds all the images, if they are no files of their own."""
        return None

    def name(self, index: int) -> str:
        return os.fsdecode(bytes(self._text[self._offsets[index] : self._offsets[index + 1]]))

    def path(self, index: int) -> str:
        return os.path.normpath(os.path.join(self.folder, self.name(index)))  # noqa: PTH118 (several times faster)

    def named(self, names: Iterable[str]) -> np.ndarray:
        """The mask ``[N]`` of the files that have one of these names."""
        wanted = set(names)
        return np.fromiter((self.name(index) in wanted for index in range(len(self))), bool, len(self))

    def encoded(self, index: int) -> bytes:
        """The image as it is stored. Raises ``UnreadableImageError``."""
        try:
            return Path(self.path(index)).read_bytes()
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None

    def prefetch(self, indices: Sequence[int]) -> None:
        """A hint that these images are read next."""

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        """RGB as uint8, ``[H, W, 3]``. Raises ``UnreadableImageError``."""
        return decode_image(self.path(index), size, fit)

    def select(self, mask: np.ndarray) -> "ImageFiles":
        """The files where ``mask`` ``[N]`` is true, with the classes that remain numbered afresh."""
        kept = map(int, np.flatnonzero(mask))
        return ImageFiles(self.folder, ((self.name(i), self.class_names[self.labels[i]]) for i in kept))
