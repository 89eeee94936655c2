"""Get every photo's proposals: from the file given, from one found near the data, or by searching."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...data.sources.layouts import existing_path
from ...errors import UserError
from ..photos import Photo
from .checks import BoxExtent, box_extent, check_extents
from .entries import Entry
from .files import candidates, read_entries
from .matching import match
from .selection import select
from .selective_search import search_all

log = logging.getLogger(__name__)

_FEW_PHOTOS, _FEW_SHARE = 5, 0.1

Matches = list[Entry | None]


def proposal_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of :func:`proposals_in_chunks` that a job's settings give."""
    data = config["data"]
    return {
        "file": data["proposals"] and Path(data["proposals"]),
        "order": data["proposal_order"],
        "max_boxes": data["max_proposals"],
        "search": config["propose"],
        "workers": data["num_workers"],
    }


def proposals_for(photos: Sequence[Photo], **options: Any) -> list[np.ndarray]:
    """All photos' proposals at once. The options are those of :func:`proposals_in_chunks`."""
    return next(proposals_in_chunks(photos, len(photos), **options), [])


def proposals_in_chunks(
    photos: Sequence[Photo],
    size: int,
    *,
    file: Path | None,
    near: Path | None = None,
    order: str,
    max_boxes: int,
    search: Mapping[str, Any],
    workers: int | None,
    problems: list[str] | None = None,
) -> Iterator[list[np.ndarray]]:
    """Yield each photo's proposals, read or made for up to ``size`` photos at a time.

    Args:
        file: ``data.proposals``, a file or a folder.
        near: Without ``file``, proposals are looked for in and beside this folder.
        order: ``data.proposal_order``.
        max_boxes: ``data.max_proposals``.
        search: The ``propose`` settings, for when there is no file.
        workers: Threads that search; None for one a core.
        problems: Each warning is added to it.

    Yields:
        float32 ``[R, 4]`` a photo: inside it, none empty or repeated, and R from 0 to ``max_boxes``.
    """
    if not photos:
        return
    matches = None
    if file is not None:
        path = existing_path(str(file), "data.proposals")
        entries = read_entries(path)
        matches = match(photos, entries)
        if gap := _describe_missing(path, photos, entries, matches):
            raise UserError(
                f"{gap}\nIt is of another data set, or of one split. Set data.proposals to this data's "
                "proposals (a folder may hold a file a split), or to null to have them made."
            )
    elif near is not None:
        matches = discover(photos, near.absolute())
    count = math.ceil(len(photos) / size)  # of even sizes, as a few photos say little of how a file fits
    for start, stop in itertools.pairwise(len(photos) * place // count for place in range(count + 1)):
        chunk, notes = photos[start:stop], list[str]()
        if matches is None:
            found, unreadable = search_all(chunk, search, workers)
            proposals = [
                select(boxes, None, photo.size, max_boxes) for photo, boxes in zip(chunk, found, strict=True)
            ]
            notes += [
                f"{chunk[index].path} has no proposals: {why}." for index, why in sorted(unreadable.items())
            ]
        else:
            proposals = _load(chunk, matches[start:stop], order, max_boxes, notes)
        for note in notes:
            log.warning("%s", note)
        if problems is not None:
            problems += notes
        yield proposals


def _describe_missing(
    path: Path, photos: Sequence[Photo], entries: Sequence[Entry], matches: Matches
) -> str | None:
    """Say so if the entries lack more than a few of the photos."""
    missing = [photo for photo, entry in zip(photos, matches, strict=True) if entry is None]
    matched = len(photos) - len(missing)
    if all(entry.detected for entry in entries):  # a detector's results leave out the photos with no boxes
        enough = matched > 0 and matched >= min(len(photos), len(entries)) / 4
    else:
        enough = len(missing) <= min(matched, max(_FEW_PHOTOS, _FEW_SHARE * len(photos)))
    if enough:
        return None
    names = f"has names such as {entries[0].key[:100]}" if entries else "is empty"
    return (
        f"{path} has proposals for {matched:,} of {len(photos):,} photos. "
        f"It lacks {missing[0].name} (id {missing[0].id}), and {names}."
    )


def discover(photos: Sequence[Photo], near: Path) -> Matches | None:
    """Match the first file near the data that has all the photos, or else all such files together."""
    merged: list[Entry] = []
    paths, passed_over = [], []
    for path in candidates(near):
        try:
            entries = read_entries(path, json=False)
            matches = match(photos, entries)
        except UserError as error:
            passed_over.append(str(error).splitlines()[0].rstrip(":"))
            continue
        if all(matches):
            return matches
        if gap := _describe_missing(path, photos, entries, matches):
            passed_over.append(gap)
        if any(matches):
            merged += entries
            paths.append(path)
    if merged and not _describe_missing(paths[0], photos, merged, matches := match(photos, merged)):
        return matches
    for reason in passed_over:
        log.warning("Not using what was found near the data. %s", reason)
    return None


def _load(
    photos: Sequence[Photo], matches: Matches, order: str, max_boxes: int, notes: list[str]
) -> list[np.ndarray]:
    sources = ", ".join(map(str, dict.fromkeys(entry.source for entry in matches if entry)))
    log.info("Proposals: %s.", sources)
    extents: dict[Path, list[BoxExtent]] = defaultdict(list)
    proposals, undefined = [], []
    progress = tqdm(photos, desc="Reading proposals", unit="photo", delay=3, leave=False)
    for photo, entry in zip(progress, matches, strict=True):
        if entry is None:
            proposals.append(np.zeros((0, 4), np.float32))
            continue
        corners, scores = entry.load()
        if not np.isfinite(corners).all():
            undefined.append(photo.name)
            finite = np.isfinite(corners).all(axis=1)
            corners, scores = corners[finite], None if scores is None else scores[finite]
        if _order_of(entry, order) == "yxyx":
            corners = corners[:, [1, 0, 3, 2]]
        if len(corners):
            extents[entry.source].append(box_extent(photo, entry, corners))
        proposals.append(select(corners, scores, photo.size, max_boxes))
    notes += filter(None, (check_extents(some, _order_of(some[0].entry, order)) for some in extents.values()))
    if undefined:
        notes.append(
            f"Left out boxes in {sources} with NaN or infinite corners, in {len(undefined):,} of "
            f"{len(photos):,} photos, such as {undefined[0]}."
        )
    if bare := [photo.name for photo, boxes in zip(photos, proposals, strict=True) if not len(boxes)]:
        notes.append(
            f"{len(bare):,} of {len(photos):,} photos have no proposals in {sources}, such as "
            f"{', '.join(bare[:3])}. Nothing can be detected in them."
        )
    return proposals


def _order_of(entry: Entry, order: str) -> str:
    return entry.order if order == "auto" else order
