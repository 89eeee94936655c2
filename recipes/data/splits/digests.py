"""Hash images to find copies. A digest is 8 bytes of the SHA-256 of a file or record."""

import functools
import hashlib

import numpy as np

from ..loading.parallel import map_images
from ..sources.files import ImageFiles

UNKNOWN = 0  # in place of the digest of an image that is unreadable, or was not read
MAX_DIGESTS = 500_000


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def is_sampled(files: ImageFiles) -> bool:
    """Whether the set is so large that only a sample of it is hashed."""
    return len(files) > MAX_DIGESTS


def digests_of(files: ImageFiles, workers: int, needed: np.ndarray | None = None) -> np.ndarray:
    """Each image's digest, int64 ``[N]``.

    Of a set beyond ``MAX_DIGESTS``, the first images of each class are read, and those that the mask
    ``needed`` has.
    """
    wanted = np.ones(len(files), bool)
    if is_sampled(files):
        wanted = rank_in_class(files.labels) < max(1, MAX_DIGESTS // (files.labels.max() + 1))
    return read_digests(files, wanted if needed is None else wanted | needed, workers)


def read_digests(files: ImageFiles, wanted: np.ndarray, workers: int) -> np.ndarray:
    """The digests of the mask ``wanted``, and ``UNKNOWN`` elsewhere."""
    digests, indices = np.full(len(files), UNKNOWN, np.int64), np.flatnonzero(wanted)
    read = functools.partial(_read_digest, files)
    found = map_images(read, indices.tolist(), workers, "Looking for copies", prefetch=files.prefetch)
    digests[indices] = [value if isinstance(value, int) else UNKNOWN for value in found]  # decoding names it
    return digests


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """How many images of its class come before each."""
    sizes, places = np.bincount(labels), np.empty(len(labels), np.int64)
    places[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(
        sizes.cumsum() - sizes, sizes
    )
    return places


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
