"""Match the entries of a proposal file to the photos, by id or by name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.sources.image_names import endings, normalize, split_suffix, unpadded
from ...errors import UserError
from ..photos import Photo
from .entries import Entry

_CLEARLY_MORE = 1.1
_CURE = "Key the proposals by each photo's path, or make them with: fulgurite propose data.root=PATH"


class _Candidates(NamedTuple):
    """The entries that fit a photo equally well, and how well: a greater ``strength`` is a closer fit."""

    entries: list[Entry]
    strength: tuple[int, ...] = ()


def match(photos: Sequence[Photo], entries: Sequence[Entry]) -> list[Entry | None]:
    """Each photo's entry, by id or by name.

    One way serves for all photos, because one photo's id can be another's stem. Bare numbers are taken for
    ids and anything else for names, unless the other way finds clearly more photos.

    Raises:
        UserError: An entry fits two photos equally well, or two different entries fit one photo.
    """
    if len(photos) == len(entries) == 1 and entries[0].unnamed:
        return [entries[0]]
    bare_numbers = all(re.fullmatch(r"0|[1-9][0-9]*", entry.key) for entry in entries)
    usual, other = (_by_id, _by_name) if bare_numbers else (_by_name, _by_id)
    candidates = usual(photos, entries)
    if len(candidates) < len(photos):
        others = other(photos, entries)
        candidates = others if len(others) > _CLEARLY_MORE * len(candidates) else candidates
    chosen = {index: _only(photos[index], each.entries) for index, each in candidates.items()}
    owners: dict[Entry, int] = {}
    matched: list[Entry | None] = [None] * len(photos)
    for index in sorted(candidates, key=lambda index: candidates[index].strength, reverse=True):
        entry = chosen[index]
        owner = owners.setdefault(entry, index)
        if photos[owner].path == photos[index].path:
            matched[index] = entry
        elif candidates[owner].strength == candidates[index].strength:
            raise UserError(
                f"{entry.key} in {entry.source} could be either of two photos:\n"
                f"  {photos[owner].path}\n  {photos[index].path}\n{_CURE}"
            )
    return matched


def _only(photo: Photo, entries: list[Entry]) -> Entry:
    """The first entry, if the others are the same photo's, as in the files of ``train`` and ``trainval``."""
    first = entries[0]
    for other in entries[1:]:
        by_name = other.key == first.key and _endings(first.key)[-1] == _endings(photo.name)[-1]
        if by_name and other.source != first.source:
            continue
        if not np.array_equal(first.load().corners, other.load().corners):
            raise UserError(
                f"Two sets of proposals fit {photo.path}:\n"
                f"  {first.key} in {first.source}\n  {other.key} in {other.source}\n{_CURE}"
            )
    return first


def _by_id(photos: Sequence[Photo], entries: Sequence[Entry]) -> dict[int, _Candidates]:
    known = defaultdict(list)
    for entry in entries:
        known[unpadded(entry.key)].append(entry)
    candidates = {}
    for index, photo in enumerate(photos):
        if fitting := known.get(unpadded(str(photo.id))):
            exact = [entry for entry in fitting if entry.key == str(photo.id)]
            candidates[index] = _Candidates(exact or fitting, (bool(exact),))
    return candidates


def _by_name(photos: Sequence[Photo], entries: Sequence[Entry]) -> dict[int, _Candidates]:
    """A key fits if it ends the photo's path, or if the photo's name ends it. The longest agreement wins."""
    keys, tails = defaultdict(list), defaultdict(list)
    for entry in entries:
        whole, *shorter = _endings(entry.key)
        keys[whole].append(entry)
        for tail in shorter:
            tails[tail].append(entry)
    candidates = {}
    for index, photo in enumerate(photos):
        for ending in _endings(photo.path.as_posix()):
            depth, fitting = ending.count("/") + 1, keys.get(ending)
            has_name = depth > photo.name.count("/")
            if not fitting and has_name:
                fitting = [e for e in tails.get(ending, []) if not _is_a_neighbour(e.key, photo.path, depth)]
            if fitting:
                agreement = [_same_stem_and_suffix(entry.key, photo.path.name) for entry in fitting]
                best = max(agreement)
                found = [entry for entry, each in zip(fitting, agreement, strict=True) if each == best]
                candidates[index] = _Candidates(found, (depth, has_name, *best))
                break
    return candidates


def _endings(name: str) -> list[str]:
    """The endings of a path without its suffix and leading zeros, the longest first."""
    return list(endings(unpadded(split_suffix(normalize(name).lstrip("/"))[0])))


def _same_stem_and_suffix(key: str, file_name: str) -> tuple[bool, bool]:
    theirs, own = (split_suffix(normalize(name).rpartition("/")[2]) for name in (key, file_name))
    return theirs[0] == own[0], theirs[1] == own[1]


def _is_a_neighbour(key: str, path: Path, depth: int) -> bool:
    """Whether the key names another file here, as ``train/cat/1.jpg`` does beside ``val/cat/1.jpg``."""
    if depth >= len(path.parents):
        return False
    other = path.parents[depth].joinpath(normalize(key).split("/")[-depth - 1], *path.parts[-depth:])
    try:
        return not other.samefile(path)
    except (OSError, ValueError):
        return False
