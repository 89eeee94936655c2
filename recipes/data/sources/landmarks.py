"""Look up each face's five landmarks by its image's name."""

import hashlib
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..tables.landmark_rows import read_landmark_rows
from .image_names import aliases, normalize


class Landmarks:
    """A table's points, in 48 bytes a row: of each name, only a 64-bit digest is kept.

    Args:
        file: The table, for messages.
        rows: Each name, and x1 y1 … x5 y5.
    """

    def __init__(self, file: Path, rows: Iterable[tuple[str, list[float]]]) -> None:
        self.file, self._example = file, ""
        digests, numbers, depths = bytearray(), array("f"), set()
        for name, coordinates in rows:
            self._example = self._example or name
            name = normalize(name)
            digests += _digest(name)
            numbers.fromlist(coordinates)
            depths.add(name.count("/") + 1)
        self._depths = sorted(depths, reverse=True)
        keys = np.frombuffer(digests, np.int64)
        order = keys.argsort()
        self._keys, self._points = keys[order], np.frombuffer(numbers, np.float32).reshape(-1, 5, 2)[order]
        repeats, bits = np.flatnonzero(self._keys[1:] == self._keys[:-1]), self._points.view(np.int32)
        self._conflicting = set(
            self._keys[repeats[(bits[repeats] != bits[repeats + 1]).any((1, 2))]].tolist()
        )

    def require(self, names: Iterable[str], spare: int = 0) -> np.ndarray:
        """The points of each image, float32 ``[N, 5, 2]``.

        A row is an image's if its name is one of that image's ``aliases``, and of no other's. So given
        absolute paths, the table's names may start at any folder above the images.

        Args:
            names: The images.
            spare: How many may lack a row. They get NaN, which ``decode_aligned`` refuses.
        """
        rows, owners, missing, examples = array("q"), array("q", bytes(8 * len(self._keys))), 0, []
        for name in names:
            path = normalize(name)
            row = self._row(path)
            rows.append(row)
            if row < 0:
                missing += 1
                examples += [f"  {name}\n"] * (missing <= 3)
            elif owners[row] in (0, owner := hash(path)):
                owners[row] = owner
            else:
                raise UserError(
                    f"One line of {self.file} fits both {name} and another image.\n"
                    "Give each image a line, with its folders and its suffix."
                )
        if missing > spare:
            raise UserError(
                f"{self.file} has no landmarks for {missing:,} of {len(rows):,} images, such as\n"
                f"{''.join(examples)}Add them, or correct the table's names. Its first is {self._example!r}."
            )
        found = np.asarray(rows)
        points = self._points[found]
        points[found < 0] = np.nan
        return points

    def _row(self, path: str) -> int:
        """The row of the image's closest alias, or -1."""
        for alias in aliases(path, self._depths):
            key = np.frombuffer(_digest(alias), np.int64).item()
            row = int(self._keys.searchsorted(key))
            if key in self._conflicting:
                raise UserError(
                    f"{self.file} has several lines for {alias}, with different points.\n"
                    "Keep the one of the face that is meant."
                )
            if row < len(self._keys) and self._keys[row] == key:
                return row
        return -1


def read_landmarks(file: Path) -> Landmarks:
    """Read a table of ``path x1 y1 … x5 y5`` lines, in any of the forms that docs/pack.md lists."""
    return Landmarks(file, read_landmark_rows(file))


def _digest(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest()
