"""``split.json``, in which a run records what it held out, for ``resume`` and ``eval`` to restore."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError

from ...errors import UserError
from ...system.output_folder import atomic_write
from ..sources.files import ImageFiles
from .digests import are_among, first_copies
from .overlap import HashedImages, Overlap
from .trained_on import TrainedOn

log = logging.getLogger(__name__)

SPLIT_FILE = "split.json"
VERSION = 1
_FINGERPRINTED_FILES, _FINGERPRINTED_BYTES = 16, 2**20


@dataclass(frozen=True)
class Holdout:
    """What a run held out: single images, or whole identities. Images are named from the data's folder.

    Attributes:
        images, fingerprint: Of a hold-out by image or by group: its images, and a hash of the whole set.
        identities, pairs: Of one by identity: those, and the pairs ``first, second, same`` that are verified.
    """

    images: list[str] = field(default_factory=list)
    fingerprint: str = ""
    identities: list[str] = field(default_factory=list)
    pairs: list[tuple[str, str, bool]] = field(default_factory=list)

    @classmethod
    def of(cls, files: ImageFiles, held: np.ndarray) -> Self:
        """The record of the images in the mask ``held``."""
        return cls([files.name(int(index)) for index in np.flatnonzero(held)], _fingerprint(files))

    @classmethod
    def load(cls, file: Path, by_identity: bool = False) -> Self:
        try:
            record = json.loads(file.read_bytes())
            if record["version"] > VERSION:
                raise UserError(f"{file} is a split of version {record['version']}. Upgrade Fulgurite.")
            names = record["identities" if by_identity else "images"]
            pairs = [tuple(pair) for pair in record["pairs"]] if by_identity else []
            are_pairs = all(tuple(map(type, pair)) == (str, str, bool) for pair in pairs)
            if not (are_pairs and isinstance(names, list) and set(map(type, names)) == {str}):
                raise TypeError("an entry has the wrong type")
            return cls(identities=names, pairs=pairs) if by_identity else cls(names, record["fingerprint"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"Cannot read the split {file} ({type(error).__name__}: {error}).\n"
                "Restore the file that the run wrote, or set data.val_root."
            ) from None

    def save(self, folder: Path) -> None:
        """Write ``split.json``, and identities' pairs as a pair list too, ``pairs.txt``."""
        file = folder / SPLIT_FILE
        try:
            if file.exists():  # one that is no split of this kind is the user's own
                self.load(file, by_identity=bool(self.identities))
        except UserError:
            raise UserError(f"The run would overwrite {file}. Choose another output_dir.") from None
        keys = ("identities", "pairs") if self.identities else ("images", "fingerprint")
        record = {"version": VERSION} | {key: getattr(self, key) for key in keys}
        with atomic_write(file) as stream:  # a resumed run rewrites the split that it depends on
            stream.write(json.dumps(record).encode() + b"\n")
        if self.identities:
            lines = "".join(f"{first}\t{second}\t{same:d}\n" for first, second, same in self.pairs)
            with atomic_write(folder / "pairs.txt") as stream:
                stream.write(lines.encode(errors="surrogateescape"))

    def mask(self, files: ImageFiles) -> np.ndarray:
        """Which of ``files`` are held out, by their names or their identities' names, bool ``[N]``."""
        if self.identities:
            return np.isin(files.class_names, self.identities)[files.labels]
        return files.named(self.images)

    def describes(self, files: ImageFiles) -> bool:
        """Whether ``files`` looks like the set that this was drawn from, perhaps in another place."""
        if self.identities:
            names = {name for pair in self.pairs for name in pair[:2]}
            return not files.names_are_indices and files.named(names).sum() == len(names)
        return self.fingerprint == _fingerprint(files) or 2 * self.mask(files).sum() > len(self.images)

    def pairs_in(self, files: ImageFiles) -> list[tuple[str, str, bool]]:
        """The pairs as paths of ``files``, the images of these identities."""
        paths = {files.name(index): files.path(index) for index in range(len(files))}
        if missing := [name for pair in self.pairs for name in pair[:2] if name not in paths]:
            raise UserError(
                f"The run's split.json holds out {missing[0]}, which is not in {files.folder}.\n"
                "Restore it, or set data.val_root to verify on other images."
            )
        if files.names_are_indices:  # another file has records of the same names
            label = dict(zip(paths, files.labels.tolist(), strict=True))
            if any((label[first] == label[second]) != same for first, second, same in self.pairs):
                source = files.packed_in or files.folder
                raise UserError(
                    f"The pairs in the run's split.json contradict the labels of {source}.\n"
                    "Give the file that it trained on, or set data.val_root to verify on this one."
                )
        return [(paths[first], paths[second], same) for first, second, same in self.pairs]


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


def restore_identities(whole: HashedImages, overlap: Overlap) -> np.ndarray:
    """The mask of the identities that the weights' own run held out, whatever they are called now."""
    held = whole.classes_of(whole.are_among(overlap.before.held_out))
    return held & ~overlap.already_trained(whole, by_identity=True)


def _fingerprint(files: ImageFiles) -> str:
    """A hash of a few files, which tells a set that was moved from another with the same names."""
    digest = hashlib.sha256(str(len(files)).encode())
    for index in np.linspace(0, len(files) - 1, _FINGERPRINTED_FILES).astype(int):
        with suppress(UnreadableImageError):  # decoding names what is missing
            digest.update(files.encoded(index)[:_FINGERPRINTED_BYTES])
    return digest.hexdigest()
