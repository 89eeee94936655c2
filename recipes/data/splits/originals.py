"""Map the digests of a packed file's images to those they had before ``pack`` encoded them anew."""

from array import array
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..sources.files import ImageFiles
from .digests import digest


def table_of(packed: Path) -> Path:
    return packed.with_name(f"{packed.name}.originals.npy")


def read_originals(packed: Path | None) -> np.ndarray | None:
    """int64 ``[2, M]``: the digests of stored images, sorted, above those of their originals."""
    if packed is None or not (file := table_of(packed)).exists():
        return None
    try:
        table = np.load(file, mmap_mode="r")
        if (table.dtype, table.ndim, len(table)) == (np.int64, 2, 2) and table.size:
            return table
    except (OSError, ValueError, EOFError):
        pass
    raise UserError(f"{file} is damaged. Copy it again, or pack the images anew.")


def originals_of(digests: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    """An image that ``table`` does not have is its own original."""
    if table is None:
        return digests
    places = np.searchsorted(table[0], digests).clip(max=table.shape[1] - 1)
    return np.where(table[0][places] == digests, table[1][places], digests)


class Originals:
    """Collects the table for the images of ``files`` as they are packed."""

    def __init__(self, files: ImageFiles) -> None:
        self.files = files
        self._stored, self._sources = array("q"), array("q")

    def note(self, index: int, stored: bytes) -> bytes:
        """Record that image ``index`` is packed as ``stored``, and give that back."""
        self._stored.append(digest(stored))
        self._sources.append(digest(self.files.encoded(index)))
        return stored

    def save(self, packed: Path) -> None:
        """Write the table beside ``packed``, unless all images kept their bytes."""
        stored = np.array(self._stored, np.int64)
        sources = originals_of(np.array(self._sources, np.int64), read_originals(self.files.packed_in))
        table = np.stack([stored, sources])[:, stored != sources]
        if table.size:
            np.save(table_of(packed), np.ascontiguousarray(table[:, table[0].argsort()]))
