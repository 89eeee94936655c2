"""Judge boxes without annotated ones: which classes the tags did not locate, and which photos to correct."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import box_iou

from ...errors import quote_some
from ..photos import Detections, Photo
from .thresholds import above_thresholds

REVIEWED_PHOTOS = 20
_MIN_PHOTOS = 5  # of a class, for anything to be said of it
_MOST = 0.9  # of the photos with either of two tags, that have both
_BORDER, _FRAME_AREA, _SAME_IOU = 0.02, 0.9, 0.7
# Each sign, and the share of a class's photos that must show it.
_SIGNS = {
    "moves when the photo is mirrored or scaled": 0.4,
    "fills the frame": 0.5,
    "lies along the border": 0.6,
    "is also another tag's": 0.5,
}
_CURE = (
    "Draw boxes in about five photos a class, such as those in review/, and train with data.boxes=PATH. "
    "Photos of the same scenes without the object, and of it alone in other scenes, help too."
)


def consistency(photos: Sequence[Photo], found: Sequence[Detections]) -> float | None:
    """The mean over the classes of the ``agreement`` in their photos. None if only one view was scored."""
    by_class = defaultdict(list)
    for photo, each in zip(photos, found, strict=True):
        for tag in photo.tags if each.agreement is not None else ():
            by_class[tag].append(each.agreement[tag])  # type: ignore[index]
    return float(np.mean([np.mean(own) for own in by_class.values()])) if by_class else None


def unlocated(class_names: Sequence[str], photos: Sequence[Photo], found: Sequence[Detections]) -> list[str]:
    """Lines that name the classes whose top boxes show signs of not being objects, and the cure."""
    signs, tagged = defaultdict(list), defaultdict(list)
    for row, (photo, each) in enumerate(zip(photos, found, strict=True)):
        for tag, own in zip(photo.tags, _signs(photo, each), strict=True):
            signs[tag].append(own)
            tagged[tag].append(row)
    signs = defaultdict(list, {tag: own for tag, own in sorted(signs.items()) if len(own) >= _MIN_PHOTOS})
    lines = []
    for place, (words, limit) in enumerate(_SIGNS.items()):
        shares = {tag: np.mean([each[place] for each in own]) for tag, own in signs.items()}
        if worst := sorted((tag for tag in shares if shares[tag] > limit), key=lambda tag: -shares[tag]):
            names, least = quote_some([class_names[tag] for tag in worst]), shares[worst[-1]]
            lines.append(
                f"  {names}: in {'at least ' * (len(worst) > 1)}{least:.0%} of photos, its best box {words}."
            )
    drawn = {label for photo in photos if photo.drawn for label in photo.drawn.labels.tolist()}
    rows = {tag: set(tagged[tag]) for tag in sorted(signs.keys() - drawn)}
    companions = {pair for photo in photos for pair in itertools.combinations(photo.tags, 2)}
    inseparable = {
        class_names[tag]: None
        for one, other in sorted(companions)
        if {one, other} <= rows.keys()
        and len(rows[one] & rows[other]) >= _MOST * len(rows[one] | rows[other])
        for tag in (one, other)
    }
    if inseparable:
        lines.append(
            f"  {quote_some(list(inseparable))}: tags that come together cannot tell which is which."
        )
    if lines:
        return ["The tags may not have located every class:", *lines, f"  {_CURE}"]
    if everywhere := [class_names[tag] for tag in rows if len(rows[tag]) == len(photos)]:
        return [
            f"Every photo has {quote_some(everywhere)}, so that was taken to be what stands out in them. If "
            "pictures/detections.png shows something else, add photos without it, or give data.boxes."
        ]
    return []


def most_worth_correcting(
    photos: Sequence[Photo], found: Sequence[Detections], thresholds: np.ndarray
) -> list[tuple[Photo, Detections]]:
    """The tagged photos of which the model is least sure, from each class in turn, with their boxes."""
    by_class = defaultdict(list)
    for row, (photo, each) in enumerate(zip(photos, found, strict=True)):
        for tag in photo.tags if photo.drawn is None else ():
            scores = each.scores[each.labels == tag]
            runners_up = np.minimum(scores[1:], each.top_scores[tag] - scores[1:]).max(initial=0)
            agreed = 1 if each.agreement is None else each.agreement[tag]
            by_class[tag].append((each.top_scores[tag] * agreed - runners_up, row))
    ranked = sorted(sorted(own) for own in by_class.values())
    turns = (each for turn in itertools.zip_longest(*ranked) for each in turn if each)
    rows = list(dict.fromkeys(row for _, row in turns))[:REVIEWED_PHOTOS]
    return [(photos[row], above_thresholds(found[row], thresholds, photos[row].tags)) for row in rows]


def _signs(photo: Photo, found: Detections) -> np.ndarray:
    """Whether each tag's top box shows each of the signs: bool ``[K, 4]``."""
    tags = list(photo.tags)
    boxes = found.top_boxes[tags] / (photo.size[::-1] * 2)
    moves = np.zeros(len(tags), bool) if found.agreement is None else found.agreement[tags] < 0.5
    fills = (boxes[:, 2:] - boxes[:, :2]).prod(1) > _FRAME_AREA
    touches = np.concatenate([boxes[:, :2], 1 - boxes[:, 2:]], 1) < _BORDER
    is_shared = np.zeros(len(tags), bool)
    if len(tags) > 1:
        is_shared = (box_iou(torch.from_numpy(boxes), torch.from_numpy(boxes)).numpy() > _SAME_IOU).sum(1) > 1
    return np.column_stack([moves, fills, (touches.sum(1) >= 2) & ~fills, is_shared])
