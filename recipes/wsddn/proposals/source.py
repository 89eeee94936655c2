"""Get every photo's proposals: from the file given, from one found near the data, or by making them."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ...data.loading.parallel import count_workers
from ...data.sources.layouts import existing_path
from ...errors import UserError
from ..photos import Photo
from .cache import Method, make_proposals
from .checks import BoxExtent, check_extents
from .entries import Entry
from .files import candidates, read_entries
from .matching import match
from .sam import SegmentAnything
from .selective_search import SelectiveSearch

log = logging.getLogger(__name__)

_FEW_PHOTOS, _FEW_SHARE = 5, 0.1

Matches = list[Entry | None]


def proposals_for(
    photos: Sequence[Photo],
    config: Mapping[str, Any],
    near: Path | Matches | None = None,
    problems: list[str] | None = None,
    device: torch.device | None = None,
) -> list[np.ndarray]:
    """All photos' proposals at once: see :func:`proposals_in_chunks`."""
    return next(proposals_in_chunks(photos, len(photos), config, near, problems, device), [])


def proposals_in_chunks(
    photos: Sequence[Photo],
    size: int,
    config: Mapping[str, Any],
    near: Path | Matches | None = None,
    problems: list[str] | None = None,
    device: torch.device | None = None,
) -> Iterator[list[np.ndarray]]:
    """Yield each photo's proposals, read or made for up to ``size`` photos at a time.

    Args:
        near: Without ``data.proposals``, files are looked for in and beside this folder. Or what
            :func:`best_near` has found there.
        problems: Each warning is added to it.
        device: For Segment Anything. None takes a GPU if there is one and the ``trainer`` settings allow it.

    Yields:
        float32 ``[R, 4]`` a photo: inside it, none empty or repeated, and R at most ``data.max_proposals``.
        Where the boxes have a confidence, it is a fifth column.
    """
    if not photos:
        return
    data, method = config["data"], method_of(config, device)
    matches: Matches | None
    if data["proposals"]:
        path = existing_path(data["proposals"], "data.proposals")
        entries = read_entries(path)
        matches = match(photos, entries)
        if gap := _describe_missing(path, photos, entries, matches):
            raise UserError(
                f"{gap}\nIt is of another data set, or of one split. Set data.proposals to this data's "
                "proposals (a folder may hold a file a split), or to null to have them made."
            )
    elif isinstance(near, Path):
        matches = best_near(photos, near, method, config["propose"]["method"])
    else:
        matches = near
    count = math.ceil(len(photos) / size)  # of even sizes, as a few photos say little of how a file fits
    for start, stop in itertools.pairwise(len(photos) * place // count for place in range(count + 1)):
        if matches is None:
            proposals, notes = _make(photos[start:stop], method, data["max_proposals"])
        else:
            proposals, notes = _load(photos[start:stop], matches[start:stop], data)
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


def best_near(photos: Sequence[Photo], near: Path, method: Method, asked: str) -> Matches | None:
    """What :func:`discover` finds, unless it is bare boxes and Segment Anything is asked for or quick."""
    matches = discover(photos, near.absolute())
    if not (matches and isinstance(method, SegmentAnything) and (asked == "sam" or method.on_gpu)):
        return matches
    entry = next(filter(None, matches))
    if entry.load().is_confidence:
        return matches
    try:
        method.prepare()
    except UserError as error:
        if asked == "sam":
            raise
        log.warning("%s\nTaking the proposals near the data, which are likely to detect less well.", error)
        return matches
    log.info(
        "Segment Anything detects better than %s is likely to. To use that, set data.proposals.", entry.source
    )
    return None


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


def method_of(config: Mapping[str, Any], device: torch.device | None = None) -> Method:
    """The way to make proposals that the ``propose`` settings choose. It loads nothing yet."""
    node, workers = config["propose"], count_workers(config["data"]["num_workers"])
    is_tiny = config["backbone"]["_target_"].endswith(".TinyTrunk")  # which is for runs that download nothing
    if node["method"] == "selective_search" or (node["method"] == "auto" and is_tiny):
        return SelectiveSearch(node["max_side"], workers)
    if device is None:
        on_gpu = config["trainer"]["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()
        device = torch.device("cuda" if on_gpu else "cpu")
    return SegmentAnything(node["name"], node["max_side"], node["points"], device, workers)


def _make(photos: Sequence[Photo], method: Method, most: int) -> tuple[list[np.ndarray], list[str]]:
    """The photos' proposals, and warnings."""
    found, unreadable = make_proposals(photos, method)
    proposals = [select_made(rows, photo.size, most) for photo, rows in zip(photos, found, strict=True)]
    return proposals, [f"{photos[i].path} has no proposals: {why}." for i, why in sorted(unreadable.items())]


def select_made(rows: np.ndarray, size: tuple[int, int], max_boxes: int) -> np.ndarray:
    """:func:`select` on what a ``Method`` gives, with or without a confidence."""
    confidence = rows[:, 4] if rows.shape[1] > 4 else None
    return select(rows[:, :4], confidence, size, max_boxes, confidence is not None)


def _load(
    photos: Sequence[Photo], matches: Matches, data: Mapping[str, Any]
) -> tuple[list[np.ndarray], list[str]]:
    """The photos' proposals, and warnings."""
    order, max_boxes = data["proposal_order"], data["max_proposals"]
    sources = ", ".join(map(str, dict.fromkeys(entry.source for entry in matches if entry)))
    log.info("Proposals: %s.", sources)
    extents: dict[Path, list[BoxExtent]] = defaultdict(list)
    proposals, undefined = [], []
    progress = tqdm(photos, desc="Reading proposals", unit="photo", delay=3, leave=False)
    for photo, entry in zip(progress, matches, strict=True):
        if entry is None:
            proposals.append(np.zeros((0, 4), np.float32))
            continue
        corners, scores, is_confidence = entry.load()
        if not np.isfinite(corners).all():
            undefined.append(photo.name)
            finite = np.isfinite(corners).all(axis=1)
            corners, scores = corners[finite], None if scores is None else scores[finite]
        if _order_of(entry, order) == "yxyx":
            corners = corners[:, [1, 0, 3, 2]]
        if len(corners):
            extents[entry.source].append(BoxExtent(photo, entry, corners))
        proposals.append(select(corners, scores, photo.size, max_boxes, is_confidence))
    misfits = (check_extents(some, _order_of(some[0].entry, order)) for some in extents.values())
    notes = list(filter(None, misfits))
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
    return proposals, notes


def _order_of(entry: Entry, order: str) -> str:
    return entry.order if order == "auto" else order


def select(
    corners: np.ndarray,
    scores: np.ndarray | None,
    size: tuple[int, int],
    max_boxes: int,
    is_confidence: bool = False,
) -> np.ndarray:
    """Clip the boxes, drop empty and repeated ones, and keep the best ``max_boxes``.

    Among equal scores, or with none, the choice is a fixed shuffle. Files are often sorted by position, so
    their first boxes would all lie on one side. The file's order has no effect on the result.

    Args:
        corners: x1, y1, x2, y2, ``[N, 4]``.
        scores: ``[N]``; NaN counts as the worst.
        size: The photo's height and width.
        is_confidence: The scores are kept, as a fifth column.

    Returns:
        float32 ``[R, 4]``, sorted by x1, then y1, x2 and y2.
    """
    boxes = np.clip(corners, 0, size[::-1] * 2).astype(np.float32)
    cost = np.zeros(len(boxes)) if scores is None else np.nan_to_num(-scores, nan=np.inf)
    kept = np.flatnonzero((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))
    kept = kept[np.lexsort((cost[kept], *boxes[kept].T[::-1]))]  # of a repeated box, the best comes first
    kept = np.delete(kept, 1 + np.flatnonzero((boxes[kept[1:]] == boxes[kept[:-1]]).all(axis=1)))
    if len(kept) > max_boxes:
        shuffle = np.random.RandomState(0).permutation(len(kept))  # the same in every release of NumPy
        kept = kept[np.sort(np.lexsort((shuffle, cost[kept]))[:max_boxes])]
    return (
        np.column_stack([boxes, -cost.clip(-1, 0)]).astype(np.float32)[kept] if is_confidence else boxes[kept]
    )
