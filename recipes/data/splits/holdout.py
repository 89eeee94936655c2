"""Holding a share of each class out of training, and the record of which images those are."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...errors import UserError
from ..images.decode import UnreadableImageError
from ..sources.files import ImageFiles
from .digests import are_among, classes_having, first_copies
from .overlap import HashedImages
from .split_file import check_share, reading_split, write_split
from .trained_on import TrainedOn

log = logging.getLogger(__name__)

_FINGERPRINTED_FILES, _FINGERPRINTED_BYTES = 16, 2**20
_MOST_HELD_RECORDS = 100_000  # about; each is named in split.json


def choose_images(labels: np.ndarray, share: float, seed: int, free: np.ndarray | None = None) -> np.ndarray:
    """A mask ``[N]`` of about ``share`` of each class: at least one image, but never its last.

    With the mask ``free``, only those are taken, as far as they go.
    """
    check_share(share)
    sizes, free = np.bincount(labels), np.ones(len(labels), bool) if free is None else free
    quota = np.minimum(np.maximum(1, np.rint(share * sizes)), sizes - 1)
    order = np.lexsort((np.random.default_rng(seed).permutation(len(labels)), ~free, labels))
    held = np.empty(len(labels), bool)
    held[order] = np.arange(len(labels)) < np.repeat(sizes.cumsum() - sizes + quota.astype(int), sizes)
    return held & free


def fingerprint(files: ImageFiles) -> str:
    """Tells a set that was moved from another whose files have the same names, by reading a few of them."""
    digest = hashlib.sha256(str(len(files)).encode())
    for index in np.linspace(0, len(files) - 1, _FINGERPRINTED_FILES).astype(int):
        with suppress(UnreadableImageError):  # decoding names what is missing
            digest.update(files.encoded(index)[:_FINGERPRINTED_BYTES])
    return digest.hexdigest()


@dataclass(frozen=True)
class Holdout:
    """The held-out ``images``, named from the data's folder, and the whole set's ``fingerprint``."""

    images: list[str]
    fingerprint: str

    @classmethod
    def of(cls, files: ImageFiles, held: np.ndarray) -> Self:
        return cls([files.name(int(index)) for index in np.flatnonzero(held)], fingerprint(files))

    @classmethod
    def load(cls, file: Path) -> Self:
        with reading_split(file) as record:
            if not isinstance(record["images"], list) or set(map(type, record["images"])) != {str}:
                raise TypeError("an entry has the wrong type")
            return cls(record["images"], record["fingerprint"])

    def describes(self, files: ImageFiles) -> bool:
        """Whether ``files`` looks like the set: by its fingerprint, or else by most of the held-out names."""
        return self.fingerprint == fingerprint(files) or 2 * files.named(self.images).sum() > len(self.images)

    def save(self, folder: Path) -> None:
        write_split(folder, asdict(self), self.load)


def draw_images(whole: HashedImages, share: float, seed: int, trained: np.ndarray) -> np.ndarray:
    """The mask of a new hold-out, of images other than the ``trained`` ones if there are any.

    Copies count as one image. One that lies in several classes has no right answer, and stays in training.
    """
    check_share(share)
    files, labels = whole.files, whole.files.labels
    if files.names_are_indices:
        share = min(share, _MOST_HELD_RECORDS / len(files))
    distinct = first_copies(whole.digests, labels) & (classes_having(whole.digests, labels) == 1)
    held = np.zeros(len(files), bool)
    for free in (~trained[distinct], None):
        held[distinct] = choose_images(labels[distinct], share, seed, free)
        if held.any():
            return held
    raise UserError(
        f"No class in {files.folder} has two images of its own that differ, so none can be held out.\n"
        "Add images, or set data.val_root."
    )


def restore_holdout(whole: HashedImages, record: TrainedOn, split_file: Path | None) -> np.ndarray:
    """The mask of a run's hold-out, by name or by content. Users delete and rename what was mislabelled."""
    files, names = whole.files, Holdout.load(split_file).images if split_file else []
    held = files.named(names)
    renamed = are_among(whole.digests, record.held_out) & ~are_among(whole.digests, whole.digests[held])
    held |= renamed & first_copies(whole.digests, np.zeros_like(files.labels))
    if names and not held.any():
        raise UserError(
            f"None of the images that the run held out, such as {names[0]}, is in {files.folder}.\n"
            "Restore them, or set data.val_root."
        )
    if (gone := len(names) - held.sum()) > 0:
        log.warning("%d of the %d held-out images are no longer in %s.", gone, len(names), files.folder)
    return held
