"""Hash images to find copies. A digest is 8 bytes of the SHA-256 of a file or record.

``pack`` may encode images anew, so a table beside a packed file gives the digests of their originals.
"""

import functools
import hashlib
from array import array
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..loading.parallel import map_images
from ..sources.files import ImageFiles

UNKNOWN = 0  # in place of the digest of an image that is unreadable, or was not read
MAX_DIGESTS = 500_000


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def is_sampled(files: ImageFiles) -> bool:
    """Whether the set is so large that only a sample of it is hashed."""
    return len(files) > MAX_DIGESTS


def digests_of(files: ImageFiles, workers: int) -> np.ndarray:
    """Each image's digest, int64 ``[N]``. Of a set beyond ``MAX_DIGESTS``, each class's first are read."""
    wanted = np.ones(len(files), bool)
    if is_sampled(files):
        wanted = rank_in_class(files.labels) < max(1, MAX_DIGESTS // (files.labels.max() + 1))
    return read_digests(files, wanted, workers)


def read_digests(files: ImageFiles, wanted: np.ndarray, workers: int) -> np.ndarray:
    """The digests of the mask ``wanted``, and ``UNKNOWN`` elsewhere."""
    digests, indices = np.full(len(files), UNKNOWN, np.int64), np.flatnonzero(wanted)
    read = functools.partial(_read_digest, files)
    found = map_images(read, indices.tolist(), workers, "Looking for copies", prefetch=files.prefetch)
    digests[indices] = [value if isinstance(value, int) else UNKNOWN for value in found]  # decoding names it
    return digests


def rank_in_class(labels: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """How many images of its class come before each: as they are listed, or in ``order``, sorted by label."""
    order = np.argsort(labels, kind="stable") if order is None else order
    sizes, ranks = np.bincount(labels), np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return ranks


def are_among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """``np.isin`` for digests: ``UNKNOWN`` equals nothing."""
    found = digests != UNKNOWN
    found[found] = np.isin(digests[found], others[others != UNKNOWN])
    return found


def first_copies(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mask of the images that repeat no earlier one of their class."""
    first = digests == UNKNOWN
    known = np.flatnonzero(~first)
    first[known[np.unique(np.stack([digests[known], labels[known]]), axis=1, return_index=True)[1]]] = True
    return first


def count_classes(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """In how many classes each image occurs."""
    counts, known = np.ones(len(digests), np.int64), np.flatnonzero(digests != UNKNOWN)
    _, image = np.unique(digests[known], return_inverse=True)
    counts[known] = np.bincount(image, first_copies(digests[known], labels[known]))[image]
    return counts


def _read_digest(files: ImageFiles, index: int) -> int:
    return digest(content) if (content := files.encoded(index)) else UNKNOWN


def originals_file(packed: Path) -> Path:
    return packed.with_name(f"{packed.name}.originals.npy")


def read_originals(packed: Path | None) -> np.ndarray | None:
    """int64 ``[2, M]``: the digests of stored images, sorted, above those of their originals."""
    if packed is None or not (file := originals_file(packed)).exists():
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

    def add(self, index: int, stored: bytes) -> bytes:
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
            np.save(originals_file(packed), np.ascontiguousarray(table[:, table[0].argsort()]))
