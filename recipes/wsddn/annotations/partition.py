"""Decide which photos are trained on and which validate: hold some out, and remove what is on both sides."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.checkpoint import Checkpoint
from ...data.loading.parallel import count_workers
from ...data.sources.files import ImageFiles
from ...data.sources.image_names import ANNOTATION_FOLDERS, subfolder
from ...data.splits.digests import are_among, digests_of
from ...data.splits.draw import choose_groups
from ...data.splits.holdout import SPLIT_FILE, Holdout, restore_holdout
from ...data.splits.overlap import HashedImages, Overlap
from ...data.splits.trained_on import TrainedOn, name_digests
from ...data.tables.spellings import fold
from ...errors import did_you_mean, quote_some
from .entries import Entry, Listing, Problems, as_text
from .splits import Splits

log = logging.getLogger(__name__)


class Partition:
    """A set's entries, sorted into ``train`` and ``val``, each cut to ``data.limit``.

    Without a validation split, training holds photos out. An evaluation holds out those that its run did,
    and of another set validates on all.

    Args:
        settings: ``seed`` and the ``data`` settings, under dotted keys as a checkpoint's are.
        checkpoint: The run that is resumed or evaluated. Its hold-out is restored.
        is_eval: Whether it is evaluated.
        drawn: The photos with drawn boxes. A new hold-out and ``data.limit`` leave them in training.

    Attributes:
        has_holdout: Whether photos were taken out of the training split.
        holdout: Their record, if they are what ``val`` holds.
        val_trained_on: What ``separate`` took from ``val`` to be scored as the training set.
    """

    def __init__(
        self,
        splits: Splits,
        settings: Mapping[str, Any],
        checkpoint: Checkpoint | None,
        problems: Problems,
        *,
        is_eval: bool,
        drawn: Collection[Entry] = (),
    ) -> None:
        self.splits, self.is_eval, self.problems = splits, is_eval, problems
        self.workers = count_workers(settings.get("data.num_workers"))
        self.holdout: Holdout | None = None
        self.val_trained_on: list[Entry] = []
        self._digests: dict[Entry, int] = {}
        self._record = checkpoint.trained_on if checkpoint else None
        self._split_file = checkpoint.beside(SPLIT_FILE) if checkpoint else None
        self._run = {**settings, **checkpoint.values} if checkpoint else settings

        train, val = (listing.entries if listing else [] for listing in (splits.train, splits.val))
        if splits.train and not is_eval and (group_by := as_text(settings.get("data.group_by"))):
            _check_groups(splits.train, group_by, problems)
        self.has_holdout = bool(train) and (self._run_held_out(train, settings) if is_eval else not val)
        if self.has_holdout:
            held = self._hold_out(train, drawn)
            if not val and held.any():
                val, self.holdout = list(compress(train, held)), Holdout.of(_by_name(train), held)
            train = list(compress(train, ~held))
        elif not val:
            train, val = [], train
        limit = settings.get("data.limit")
        self.train = [entry for i, entry in enumerate(train) if limit is None or i < limit or entry in drawn]
        self.val = val[:limit]

    def hashed(self, entries: Sequence[Entry]) -> HashedImages:
        """The photos by path, with their digests. Each is read once, however often it is asked for."""
        if unread := [entry for entry in entries if entry not in self._digests]:
            digests = digests_of(_by_path(unread), self.workers)
            self._digests.update(zip(unread, digests.tolist(), strict=True))
        return HashedImages(_by_path(entries), np.array([self._digests[e] for e in entries], np.int64))

    def separate(self, overlap: Overlap) -> None:
        """Take the photos that are on both sides out of one, as ``Overlap.separate`` decides."""
        val = self.hashed(self.val)
        overlap.train = self.hashed(self.train) if self.train and not self.is_eval else None
        if self.holdout:
            overlap.held_out = val.digests
        masks = overlap.separate(val, self.splits.listings[-1].source)
        if overlap.train and len(files := overlap.train.files) < len(self.train):
            kept = set(map(files.name, range(len(files))))
            self.train = [entry for entry in self.train if str(entry.path) in kept]
        self.val, self.val_trained_on = (list(compress(self.val, mask)) for mask in masks)
        # Checkpoints hold this hash, so it takes the values without their fields' names.
        texts = (repr([(a.name, a.box, a.difficult, a.crowd) for a in e.annotations]) for e in self.val)
        overlap.hash_validation(name_digests(texts))

    def make_names_unique(self) -> None:
        """Where two photos share a name, all get their split's folder before it."""
        folders, val = {entry.name: entry.folder for entry in self.train}, self.val + self.val_trained_on
        if any(folders.get(entry.name, entry.folder) != entry.folder for entry in val):
            top = Path(os.path.commonpath([self.train[0].folder, val[0].folder]))
            for entry in self.train + val:
                name = Path(os.path.relpath(entry.path, top)).as_posix()
                entry.folder, entry.name, entry.id = top, name, name if entry.id == entry.name else entry.id

    def trained_without_record(self, has_val_root: bool) -> list[Entry]:
        """What a run on this set trained on, if its checkpoint is too old to say.

        Such a run also took the splits of one table, or the XML files behind two tables, for one set.
        """
        folder, train, val = self.splits
        merged = train.whole_file if train else []
        is_table = val and not has_val_root and val.source.suffix.lower() == ".csv"
        if train and val and is_table and self._split_file and subfolder(folder, *ANNOTATION_FOLDERS):
            merged = train.entries + val.entries
        held = set(Holdout.load(self._split_file).images) if train and self._split_file else set()
        own = self.train if val or self.has_holdout else self.val
        return own + [entry for entry in merged if entry.name not in held]

    def _run_held_out(self, entries: list[Entry], settings: Mapping[str, Any]) -> bool:
        """Whether the evaluated run held some of these photos out, in this place or in another."""
        record, file = self._record, self._split_file
        if record and record.holdout_is_from(self._digests_to_restore(entries)):
            return True
        if self._run["data.root"] == settings["data.root"] and self._run.get("data.val_root") is None:
            return file is not None or not (self.splits.val or record)
        return not record and file is not None and Holdout.load(file).describes(_by_name(entries))

    def _hold_out(self, entries: list[Entry], drawn: Collection[Entry]) -> np.ndarray:
        """The mask of the held-out entries: the run's own, or else a new draw."""
        group_by, record = as_text(self._run.get("data.group_by")), self._record or TrainedOn()
        groups, digests = [entry.group(group_by) for entry in entries], self._digests_to_restore(entries)
        if self._split_file or record.holdout_is_from(digests):
            held = restore_holdout(HashedImages(_by_name(entries), digests), record, self._split_file)
            apart = {fold(group) for group in compress(groups, held) if group is not None}
            held |= np.array([group is not None and fold(group) in apart for group in groups])  # added since
        else:
            held = self._draw(entries, groups, drawn)
        if held.any():
            log.info("Holding out %s of %s photos for validation.", f"{held.sum():,}", f"{len(held):,}")
        else:
            unit = f"value of {group_by}" if any(groups) else "photo"
            self.problems.refuse(
                f"Nothing in {self.splits.listings[0].source} can be held out: "
                f"each {unit} has all the photos of some class.\n"
                f"Add photos, or set data.val_root{' or another data.group_by' if any(groups) else ''}."
            )
        return held

    def _draw(self, entries: list[Entry], groups: list[str | None], drawn: Collection[Entry]) -> np.ndarray:
        """The draw of a run without drawn boxes if that spares them all, so that the two runs compare.

        Otherwise it is among the other photos, unless those have nothing to validate on.
        """
        share, seed = self._run["data.holdout"], self._run["seed"]
        tags = [frozenset(map(fold, entry.tags)) for entry in entries]
        held = choose_groups(tags, groups, share, seed)
        kept = np.array([entry in drawn for entry in entries])
        if kept.any():  # and their copies and groups
            digests = self.hashed(entries).digests
            kept |= are_among(digests, digests[kept])
            together = {fold(group) for group in compress(groups, kept) if group is not None}
            kept |= np.array([group is not None and fold(group) in together for group in groups])
        if not (held & kept).any() or kept.all():
            return held
        free, others = ~kept, np.zeros_like(held)
        share = float(min(share / free.mean(), max(share, 0.5)))
        others[free] = choose_groups(list(compress(tags, free)), list(compress(groups, free)), share, seed)
        return others if any(compress(tags, others)) else held

    def _digests_to_restore(self, entries: list[Entry]) -> np.ndarray:
        """The photos are read only if the checkpoint has held-out digests to compare them with."""
        if self._record and len(self._record.held_out):
            return self.hashed(entries).digests
        return np.zeros(len(entries), np.int64)


def _check_groups(listing: Listing, group_by: str, problems: Problems) -> None:
    without = [entry for entry in listing.entries if entry.group(group_by) is None]
    if len(without) == len(listing.entries):
        known = list(dict.fromkeys(["folder", *(key for entry in listing.entries for key in entry.fields)]))
        problems.refuse(
            f"data.group_by={group_by}: no photo in {listing.source} has that."
            f"{did_you_mean(group_by, known)}\nChoose from {quote_some(known, 20)}."
        )
    elif without:
        problems.warn(
            f"{len(without):,} photos have no {group_by}, such as {without[0].place}. "
            "Each counts as a group of its own."
        )


def _by_name(entries: Sequence[Entry]) -> ImageFiles:
    """As ``split.json`` names them."""
    return ImageFiles(entries[0].folder, ((entry.name, "") for entry in entries))


def _by_path(entries: Sequence[Entry]) -> ImageFiles:
    """Classed by their first tags."""
    return ImageFiles(Path(), ((str(e.path), min(map(fold, e.tags), default="")) for e in entries))
