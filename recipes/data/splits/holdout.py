"""Holding a share of each class out of training, and the record of which images those are."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...errors import UserError
from ..decode import UnreadableImageError
from ..files import ImageFiles
from ..recordio.images import RecordImages
from .split_file import check_share, reading_split, write_split

log = logging.getLogger(__name__)

_FINGERPRINTED_FILES, _FINGERPRINTED_BYTES = 16, 2**20
_MOST_HELD_RECORDS = 100_000  # about; each is named in split.json


def choose_images(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask ``[N]`` of about ``share`` of each class: at least one image, but never its last."""
    check_share(share)
    sizes = np.bincount(labels)
    quota = np.minimum(np.maximum(1, np.rint(share * sizes)), sizes - 1)
    order = np.lexsort((np.random.default_rng(seed).permutation(len(labels)), labels))
    held = np.empty(len(labels), bool)
    held[order] = np.arange(len(labels)) < np.repeat(sizes.cumsum() - sizes + quota.astype(int), sizes)
    return held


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
    def drawn(cls, files: ImageFiles, share: float, seed: int) -> Self:
        check_share(share)
        if isinstance(files, RecordImages):
            share = min(share, _MOST_HELD_RECORDS / len(files))
        held = np.flatnonzero(choose_images(files.labels, share, seed))
        if not len(held):
            raise UserError(
                f"Every class in {files.folder} has one image, so none can be held out.\n"
                "Add images, or set data.val_root."
            )
        return cls([files.name(int(index)) for index in held], fingerprint(files))

    @classmethod
    def load(cls, file: Path) -> Self:
        with reading_split(file) as record:
            if not isinstance(record["images"], list) or set(map(type, record["images"])) != {str}:
                raise TypeError("an entry has the wrong type")
            return cls(record["images"], record["fingerprint"])

    def save(self, folder: Path) -> None:
        write_split(folder, asdict(self), self.load)

    def mask(self, files: ImageFiles) -> np.ndarray:
        """Which of ``files`` are held out, ``[N]``. Some may be gone: users delete what was mislabelled."""
        names = set(self.images)
        held = files.named(names)
        if not held.any():
            raise UserError(
                f"None of the images that the run held out, such as {self.images[0]}, is in {files.folder}.\n"
                "Restore them, or set data.val_root."
            )
        if gone := len(names) - held.sum():
            log.warning("%d of the %d held-out images are no longer in %s.", gone, len(names), files.folder)
        return held
