"""Build a ``Photo`` from each entry, with its image's size and its boxes fitted to that."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import compress
from pathlib import Path

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, exif_orientation, upright_size

from ...data.loading.parallel import map_images
from ..photos import GroundTruth, Photo
from .entries import NOT_A_BOX, Annotation, Entry, Listing, Problems

_OVERHANG = 0.1  # the share of a side by which a box may leave the photo, and is clipped


def build_photos(
    entries: Sequence[Entry],
    split: Listing,
    labels: dict[str, int],
    problems: Problems,
    drawn: Mapping[Entry, GroundTruth] | None = None,
) -> list[Photo]:
    """The readable entries. If their ``split`` has boxes, an empty photo is known to have none."""
    photos, has_boxes = [], any(entry.has_boxes for entry in split.entries)
    with closing(map_images(_read_size, entries, 0, "Opening photos")) as sizes:  # before an error is printed
        for entry, size in zip(entries, sizes, strict=True):
            path = Path(os.path.normpath(entry.path))
            if isinstance(size, UnreadableImageError):
                problems.skip(path, f"{size} (see {entry.place})")
                continue
            own = drawn.get(entry) if drawn else None
            tags = {labels[tag] for tag in entry.tags}.union(own.labels.tolist() if own else ())
            truth = _ground_truth(entry, size, labels, problems) if has_boxes else None
            photos.append(Photo(path, entry.name, entry.id, size, tuple(sorted(tags)), truth, own))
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
    boxes = _in_pixels(entry, size, problems)
    if fault := next(_faults(entry, boxes, size), None):
        problems.warn(f"{fault[1]}. Until it is corrected, only the photo's tags are used.", "a bad box")
        return None
    return _objects(entry.annotations, boxes, size, labels)


def drawn_boxes(
    entry: Entry, size: tuple[int, int], labels: dict[str, int], problems: Problems
) -> GroundTruth | None:
    """The boxes to train on. A class with a bad one has none, or its object would be taught as background."""
    boxes, spoilt = _in_pixels(entry, size, problems), set()
    for name, fault in _faults(entry, boxes, size):
        spoilt.add(name)
        problems.warn(
            f"{fault}. Until it is corrected, no box of that class in {entry.name} is used.",
            "a bad drawn box",
        )
    kept = [tag not in spoilt for tag in entry.tags]
    return _objects(list(compress(entry.annotations, kept)), boxes[kept], size, labels) if any(kept) else None


def _objects(
    annotations: Sequence[Annotation], boxes: np.ndarray, size: tuple[int, int], labels: dict[str, int]
) -> GroundTruth:
    crowd = np.array([annotation.crowd for annotation in annotations], bool)
    return GroundTruth(
        boxes.clip(0, _extent(size)).astype(np.float32),
        np.array([labels[annotation.name] for annotation in annotations], np.int64),
        np.array([annotation.difficult for annotation in annotations], bool) | crowd,
        crowd if crowd.any() else None,
    )


def _in_pixels(entry: Entry, size: tuple[int, int], problems: Problems) -> np.ndarray:
    """The entry's boxes in the pixels of its upright photo, ``[K, 4]``."""
    boxes = np.array([each.box or NOT_A_BOX for each in entry.annotations], np.float64).reshape(-1, 4)
    stated = entry.size or size
    if entry.is_normalized:
        stated = stated if _is_stored_shape(stated, size, entry.path) else size
        boxes *= _extent(stated)
    if stated != size and np.isfinite(boxes).any():
        boxes, done = _reconcile(boxes, entry, stated, size)
        problems.warn(
            f"{entry.place} gives the size {stated[1]:g}×{stated[0]:g}, but {entry.name} is "
            f"{size[1]}×{size[0]}. The boxes are {done}. If that is wrong, correct the annotation.",
            "another size than their annotation gives",
        )
    return boxes


def _faults(entry: Entry, boxes: np.ndarray, size: tuple[int, int]) -> Iterator[tuple[str, str]]:
    """The class of each bad box, and where and what it is."""
    for number, (each, box) in enumerate(zip(entry.annotations, boxes.tolist(), strict=True), start=1):
        if fault := _fault(box, size) if each.box else "is missing":
            yield (
                each.name,
                f"{each.place or f'{entry.place}, object {number}'} ({each.name}): its box {fault}",
            )


def have_one_shape(stated: tuple[float, float], size: tuple[int, int], photo: Path) -> bool:
    """Whether ``stated`` is the size of a scaled copy of the photo, upright or as it is stored."""
    return _are_alike(stated, size) or _is_stored_shape(stated, size, photo)


def _are_alike(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether they have one aspect ratio, to a pixel."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def _is_stored_shape(stated: tuple[float, float], size: tuple[int, int], photo: Path) -> bool:
    """Whether it fits only the stored pixels, which the EXIF tag turns by a quarter."""
    is_turned = stated != size and (stated == size[::-1] or not _are_alike(stated, size))
    return is_turned and _are_alike(stated, size[::-1]) and exif_orientation(photo) in (5, 6, 7, 8)


def _extent(size: tuple[float, float]) -> np.ndarray:
    """The largest x1, y1, x2 and y2 in a photo of this height and width."""
    return np.tile(size[::-1], 2)


def _reconcile(
    boxes: np.ndarray, entry: Entry, stated: tuple[float, float], size: tuple[int, int]
) -> tuple[np.ndarray, str]:
    """Boxes that do not fit the stated size were not drawn at it, so it is merely wrong."""
    drawn_at = _extent(stated)
    if not (boxes > drawn_at + 1).any():
        if _is_stored_shape(stated, size, entry.path):
            orientation = exif_orientation(entry.path)
            boxes = (boxes * _extent(size[::-1]) / drawn_at)[:, [1, 0, 3, 2]]
            if orientation in (6, 7):
                boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
            if orientation in (7, 8):
                boxes[:, [1, 3]] = size[0] - boxes[:, [3, 1]]
            return boxes, "turned as its EXIF tag says"
        if _are_alike(stated, size):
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
