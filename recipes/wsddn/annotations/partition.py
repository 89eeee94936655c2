"""Holding photos out of training when each may have several classes, and groups must stay together."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.checkpoint import Checkpoint
from ...data.sources.files import ImageFiles
from ...data.sources.image_names import ANNOTATION_FOLDERS, subfolder
from ...data.splits.holdout import Holdout, restore_holdout
from ...data.splits.overlap import HashedImages
from ...data.splits.split_file import SPLIT, check_share
from ...data.splits.trained_on import TrainedOn
from ...data.tables.spellings import fold
from ...errors import did_you_mean, quote_some
from .entries import Entry, Listing, Problems

log = logging.getLogger(__name__)


def group_of(entry: Entry, group_by: str | None) -> str | None:
    if group_by is None:
        return None
    if fold(group_by) == "folder":
        return entry.path.parent.name
    value = next((value for key, value in entry.fields.items() if fold(key) == fold(group_by)), None)
    return None if value in (None, "") else str(value)


def check_groups(listing: Listing, group_by: str, problems: Problems) -> None:
    without = [entry for entry in listing.entries if group_of(entry, group_by) is None]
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


def choose_photos(
    tags: Sequence[frozenset[str]], groups: Sequence[str | None], share: float, seed: int
) -> np.ndarray:
    """A mask ``[N]`` of about ``share`` of the photos and of each class, in whole groups.

    The rarest classes choose first: each gets a group, and then more up to its share. A group that holds
    a class's last training photo stays. Empty photos count as a class.
    """
    check_share(share)
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[index if group is None else fold(group)].append(index)
    units = list(members.values())
    units = [units[i] for i in np.random.default_rng(seed).permutation(len(units))]
    contents = [Counter(tag for index in unit for tag in tags[index] or [""]) for unit in units]
    totals: Counter[str] = Counter()
    holders = defaultdict(list)
    for unit, content in enumerate(contents):
        totals.update(content)
        for tag in content:
            holders[tag].append(unit)
    rarest_first = sorted(totals, key=lambda tag: (totals[tag], tag))
    taken: set[int] = set()
    held: Counter[str] = Counter()
    count, target = 0, share * len(tags)

    def take(unit: int, most: float) -> bool:
        nonlocal count
        if unit in taken or count + len(units[unit]) > most:
            return False
        if any(held[tag] + photos == totals[tag] for tag, photos in contents[unit].items()):
            return False
        taken.add(unit)
        held.update(contents[unit])
        count += len(units[unit])
        return True

    for tag in rarest_first:
        if not held[tag] and not any(take(unit, target) for unit in holders[tag]):
            most = (target + len(tags)) / 2 if taken else len(tags)  # past the share, but not without end
            any(take(unit, most) for unit in sorted(holders[tag], key=lambda unit: len(units[unit])))
    for tag in rarest_first:
        for unit in holders[tag]:
            if all(held[each] + n / 2 <= share * totals[each] for each, n in contents[unit].items()):
                take(unit, target + len(units[unit]) / 2)
    for unit in range(len(units)):
        take(unit, target + len(units[unit]) / 2)
    mask = np.zeros(len(tags), bool)
    mask[[index for unit in taken for index in units[unit]]] = True
    return mask


def hold_out(
    listing: Listing,
    digests: np.ndarray,
    settings: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    problems: Problems,
) -> tuple[np.ndarray, Holdout | None]:
    """The mask of the held-out entries, and its record. ``settings`` has dotted keys, as a checkpoint's."""
    entries, files = listing.entries, _files(listing)
    settings = {**settings, **checkpoint.values} if checkpoint else settings
    group_by = settings.get("data.group_by")
    groups = [group_of(entry, None if group_by is None else str(group_by)) for entry in entries]
    record, file = (checkpoint.trained_on, checkpoint.beside(SPLIT)) if checkpoint else (None, None)
    if file or (record and record.held_out_of(digests)):
        held = restore_holdout(HashedImages(files, digests), record or TrainedOn(), file)
        apart = {fold(group) for group, out in zip(groups, held, strict=True) if out and group is not None}
        held |= np.array([group is not None and fold(group) in apart for group in groups])  # added since
    else:
        tags = [frozenset(map(fold, entry.tags)) for entry in entries]
        held = choose_photos(tags, groups, settings["data.holdout"], settings["seed"])
    if not held.any():
        unit = f"value of {group_by}" if any(groups) else "photo"
        problems.refuse(
            f"Nothing in {listing.source} can be held out: each {unit} has all the photos of some class.\n"
            f"Add photos, or set data.val_root{' or another data.group_by' if any(groups) else ''}."
        )
        return held, None
    log.info("Holding out %s of %s photos for validation.", f"{held.sum():,}", f"{len(held):,}")
    return held, Holdout.of(files, held)


def held_out_of(
    listing: Listing, digests: np.ndarray, checkpoint: Checkpoint, root: object, has_val: bool
) -> bool:
    """Whether the checkpoint's run held some of these photos out, in this place or in another."""
    file, record = checkpoint.beside(SPLIT), checkpoint.trained_on
    if record and record.held_out_of(digests):
        return True
    if checkpoint.values.get("data.root") == root and checkpoint.values.get("data.val_root") is None:
        return file is not None or not (has_val or record)
    return not record and file is not None and Holdout.load(file).describes(_files(listing))


def once_merged(train: Listing, val: Listing | None, folder: Path, checkpoint: Checkpoint) -> list[Entry]:
    """What a run without a record trained on, where its release saw one set in what are now splits."""
    file, entries = checkpoint.beside(SPLIT), train.whole_file
    if file and val and val.source.suffix.lower() == ".csv" and subfolder(folder, *ANNOTATION_FOLDERS):
        entries = [*train.entries, *val.entries]  # it read the XML files, and not the tables of their boxes
    held = set(Holdout.load(file).images) if file else set()
    return [entry for entry in entries if entry.name not in held]


def _files(listing: Listing) -> ImageFiles:
    return ImageFiles(listing.entries[0].folder, ((entry.name, "") for entry in listing.entries))
