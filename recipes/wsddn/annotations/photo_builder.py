"""Build a ``Photo`` from each entry, with its image's size and its boxes fitted to that."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from ...data.images.decode import UnreadableImageError, exif_orientation, upright_size
from ...data.loading.parallel import map_images
from ..photos import GroundTruth, Photo
from .entries import Entry, Listing, Problems

_OVERHANG = 0.1  # the share of a side by which a box may leave the photo, and is clipped


def build_photos(
    entries: Sequence[Entry], split: Listing, labels: dict[str, int], problems: Problems
) -> list[Photo]:
    """The readable entries. If their ``split`` has boxes, an empty photo is known to have none."""
    photos, has_boxes = [], any(entry.has_boxes for entry in split.entries)
    with closing(map_images(_read_size, entries, 0, "Opening photos")) as sizes:  # before an error is printed
        for entry, size in zip(entries, sizes, strict=True):
            path = Path(os.path.normpath(entry.path))
            if isinstance(size, UnreadableImageError):
                problems.skip(path, f"{size} (see {entry.place})")
                continue
            tags = tuple(sorted({labels[tag] for tag in entry.tags}))
            truth = _ground_truth(entry, size, labels, problems) if has_boxes else None
            photos.append(Photo(path, entry.name, entry.id, size, tags, truth))
    return photos


def _read_size(entry: Entry) -> tuple[int, int]:
    if entry.not_found:
        raise UnreadableImageError(entry.not_found)
    return upright_size(os.path.normpath(entry.path))


def _ground_truth(
    entry: Entry, size: tuple[int, int], labels: dict[str, int], problems: Problems
) -> GroundTruth | None:
    """The photo's ground truth, or None if any box is unusable: a right detection would count as wrong."""
    if any(annotation.box is None for annotation in entry.annotations):
        return None
    boxes = np.array([annotation.box for annotation in entry.annotations], np.float64).reshape(-1, 4)
    if entry.is_normalized:
        boxes *= _extent(size)
    elif len(boxes) and entry.size and entry.size != size and np.isfinite(boxes).all():
        boxes, done = _reconcile(boxes, entry, entry.size, size)
        problems.warn(
            f"{entry.place} gives the size {entry.size[1]:g}×{entry.size[0]:g}, but {entry.name} is "
            f"{size[1]}×{size[0]}. The boxes are {done}. If that is wrong, correct the annotation.",
            "another size than their annotation gives",
        )
    for number, (annotation, box) in enumerate(zip(entry.annotations, boxes.tolist(), strict=True), start=1):
        if fault := _fault(box, size):
            problems.warn(
                f"{entry.place}, object {number} ({annotation.name}): its box {fault}. "
                "Until it is corrected, only the photo's tags are used.",
                "a bad box",
            )
            return None
    crowd = np.array([annotation.crowd for annotation in entry.annotations], bool)
    return GroundTruth(
        boxes.clip(0, _extent(size)).astype(np.float32),
        np.array([labels[tag] for tag in entry.tags], np.int64),
        np.array([annotation.difficult for annotation in entry.annotations], bool) | crowd,
        crowd if crowd.any() else None,
    )


def _extent(size: tuple[float, float]) -> np.ndarray:
    """The largest x1, y1, x2 and y2 in a photo of this height and width."""
    return np.tile(size[::-1], 2)


def _reconcile(
    boxes: np.ndarray, entry: Entry, stated: tuple[float, float], size: tuple[int, int]
) -> tuple[np.ndarray, str]:
    """Boxes that do not fit the stated size were not drawn at it, so it is merely wrong."""
    (height, width), drawn_at = stated, _extent(stated)
    if (boxes <= drawn_at + 1).all():
        if stated == size[::-1] and (orientation := exif_orientation(entry.path)) in (5, 6, 7, 8):
            boxes = boxes[:, [1, 0, 3, 2]]
            if orientation in (6, 7):
                boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
            if orientation in (7, 8):
                boxes[:, [1, 3]] = size[0] - boxes[:, [3, 1]]
            return boxes, "turned as its EXIF tag says"
        if abs(height * size[1] - width * size[0]) <= max(height, width, *size):  # one shape, to a pixel
            return boxes * _extent(size) / drawn_at, "scaled with it"
    return boxes, "taken as they are"


def _fault(box: list[float], size: tuple[int, int]) -> str | None:
    (x1, y1, x2, y2), (height, width) = box, size
    if not np.isfinite(box).all():
        return "is not four numbers"
    corners = f"from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})"
    if x2 <= x1 or y2 <= y1:
        return f"{corners} is empty or inside out"
    if max(x2, y2) <= 1 < min(size):
        return f"{corners} seems to be in shares of the photo, not in pixels"
    overhang = max((max(-x1, x2 - width) - 1) / width, (max(-y1, y2 - height) - 1) / height)
    if overhang > _OVERHANG or x1 >= width or y1 >= height or min(x2, y2) <= 0:
        return f"{corners} leaves the {width}×{height} photo"
    return None
