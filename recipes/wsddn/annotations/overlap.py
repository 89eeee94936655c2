"""Keeping a detection set's training photos out of its validation figures."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.sources.files import ImageFiles
from ...data.splits.digests import digests_of
from ...data.splits.overlap import HashedImages, Overlap
from ...data.splits.trained_on import name_digests
from ...data.tables.spellings import fold
from .entries import Entry


class PhotoDigests:
    """Reads each entry's photo once, however often it is asked for."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._known: dict[Entry, int] = {}

    def contents(self, entries: Sequence[Entry]) -> HashedImages:
        """Classed by their first tags."""
        if unread := [entry for entry in entries if entry not in self._known]:
            self._known.update(zip(unread, digests_of(_files(unread), self.workers).tolist(), strict=True))
        return HashedImages(_files(entries), np.array([self._known[entry] for entry in entries], np.int64))


def separate(
    train: list[Entry], val: list[Entry], digests: PhotoDigests, overlap: Overlap, source: Path
) -> tuple[list[Entry], list[Entry], list[Entry]]:
    """The entries left to train on, those to validate on, and those to measure as the training set."""
    measured = overlap.separate(digests.contents(val), source)
    if overlap.train and len(files := overlap.train.files) < len(train):
        kept = set(map(files.name, range(len(files))))
        train = [entry for entry in train if str(entry.path) in kept]
    counted, trained_on = ([val[index] for index in np.flatnonzero(mask)] for mask in measured)
    overlap.hash_validation(name_digests(map(_hashed_text, counted)))
    return train, counted, trained_on


def make_names_unique(train: list[Entry], val: list[Entry]) -> None:
    """Where two photos share a name, all get their split's folder before it."""
    folders = {entry.name: entry.folder for entry in train}
    if any(folders.get(entry.name, entry.folder) != entry.folder for entry in val):
        top = Path(os.path.commonpath([train[0].folder, val[0].folder]))
        for entry in train + val:
            name = Path(os.path.relpath(entry.path, top)).as_posix()
            entry.folder, entry.name, entry.id = top, name, name if entry.id == entry.name else entry.id


def _hashed_text(entry: Entry) -> str:
    """Checkpoints hold a hash of this text to tell whether their validation set changed, so it is fixed."""
    return repr(entry.annotations).replace("Annotation(name=", "Mark(name=")


def _files(entries: Sequence[Entry]) -> ImageFiles:
    tags = (min(map(fold, entry.tags), default="") for entry in entries)
    return ImageFiles(Path(), zip((str(entry.path) for entry in entries), tags, strict=True))
