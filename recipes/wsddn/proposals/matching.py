"""Decide which entry of a proposal file is which photo."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.images.decode import IMAGE_SUFFIXES
from ...errors import UserError
from ..photos import Photo
from .entries import Entry

_NUMBER = re.compile(r"[0-9]{1,30}|[0-9]{4}_[0-9]{6}")  # the second is VOC's 2008_000123
_CLEARLY_MORE = 1.1
_CURE = "Key the proposals by each photo's path, or make them with: fulgurite propose data.root=PATH"


class _Name(NamedTuple):
    """A path taken apart. ``parts`` are its folders and its stem, the stem without leading zeros."""

    parts: tuple[str, ...]
    stem: str
    suffix: str


class _Claim(NamedTuple):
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
    claims = usual(photos, entries)
    if len(claims) < len(photos) and len(more := other(photos, entries)) > _CLEARLY_MORE * len(claims):
        claims = more
    chosen = {index: _only(photos[index], claim.entries) for index, claim in claims.items()}
    owners: dict[Entry, int] = {}
    matched: list[Entry | None] = [None] * len(photos)
    for index in sorted(claims, key=lambda index: claims[index].strength, reverse=True):
        entry = chosen[index]
        owner = owners.setdefault(entry, index)
        if photos[owner].path == photos[index].path:
            matched[index] = entry
        elif claims[owner].strength == claims[index].strength:
            raise UserError(
                f"{entry.key} in {entry.source} could be either of two photos:\n"
                f"  {photos[owner].path}\n  {photos[index].path}\n{_CURE}"
            )
    return matched


def _only(photo: Photo, entries: list[Entry]) -> Entry:
    """The first entry, if the others are the same photo's, as in the files of ``train`` and ``trainval``."""
    first = entries[0]
    for other in entries[1:]:
        by_name = other.key == first.key and _name(first.key).parts[-1] == _name(photo.name).parts[-1]
        if by_name and other.source != first.source:
            continue
        if not np.array_equal(first.load().corners, other.load().corners):
            raise UserError(
                f"Two sets of proposals fit {photo.path}:\n"
                f"  {first.key} in {first.source}\n  {other.key} in {other.source}\n{_CURE}"
            )
    return first


def _by_id(photos: Sequence[Photo], entries: Sequence[Entry]) -> dict[int, _Claim]:
    known = defaultdict(list)
    for entry in entries:
        known[_unpadded(entry.key)].append(entry)
    claims = {}
    for index, photo in enumerate(photos):
        if fitting := known.get(_unpadded(str(photo.id))):
            exact = [entry for entry in fitting if entry.key == str(photo.id)]
            claims[index] = _Claim(exact or fitting, (bool(exact),))
    return claims


def _by_name(photos: Sequence[Photo], entries: Sequence[Entry]) -> dict[int, _Claim]:
    """A key fits if it ends the photo's path, or if the photo's name ends it. The longest agreement wins."""
    endings = defaultdict(list)
    for entry in entries:
        key = _name(entry.key)
        for depth in range(1, len(key.parts) + 1):
            endings[key.parts[-depth:], depth == len(key.parts)].append((key, entry))
    claims = {}
    for index, photo in enumerate(photos):
        own, name_depth = _name(photo.path.as_posix()), len(_name(photo.name).parts)
        for depth in range(len(own.parts), 0, -1):
            fitting = endings.get((own.parts[-depth:], True))
            if not fitting and depth >= name_depth:
                longer = endings.get((own.parts[-depth:], False), [])
                fitting = [pair for pair in longer if not _is_a_neighbour(pair[0], photo.path, depth)]
            if fitting:
                spelling = [(key.stem == own.stem, key.suffix == own.suffix) for key, _ in fitting]
                best = max(spelling)
                found = [entry for (_, entry), fit in zip(fitting, spelling, strict=True) if fit == best]
                claims[index] = _Claim(found, (depth, depth >= name_depth, *best))
                break
    return claims


def _is_a_neighbour(key: _Name, path: Path, depth: int) -> bool:
    """Whether the key names another file here, as ``train/cat/1.jpg`` does beside ``val/cat/1.jpg``."""
    if depth >= len(path.parents):
        return False
    other = path.parents[depth].joinpath(key.parts[-depth - 1], *path.parts[-depth:])
    try:
        return not other.samefile(path)
    except (OSError, ValueError):
        return False


def _name(text: str) -> _Name:
    parts = [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", text)) if part not in ("", ".")]
    *folders, last = parts[-64:] or [""]
    stem, dot, suffix = last.rpartition(".")
    if (dot + suffix).lower() not in IMAGE_SUFFIXES:
        stem, suffix = last, ""
    return _Name((*folders, _unpadded(stem)), stem, suffix)


def _unpadded(text: str) -> str:
    return str(int(text)) if _NUMBER.fullmatch(text) else text
