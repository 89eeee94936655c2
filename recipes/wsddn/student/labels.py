"""Choose the boxes that the student learns from: pseudo-boxes of a photo's tags, or those that were drawn."""

import numpy as np

from ..photos import Detections, Photo
from ..results.thresholds import NESTED, shared_areas

_SAME_IOU = 0.7
_STUDENT_FLOORS, _MIN_STUDENT_SCORE = (0.8, 0.3), 0.35


def pseudo_boxes(photo: Photo, found: Detections, sure: float = 0.4, doubtful: float = 0.08) -> np.ndarray:
    """Rows of x1, y1, x2, y2 as fractions, the class, and 1 for an object or 0 for what may be one.

    Boxes are taken best first. One is an object if it scores ``sure`` times its class's best, lies neither
    in nor around another of its class, and is not already another class's. Every tag gets an object, if it
    has any box. Other boxes that score ``doubtful`` times the best are not to be taught as background.
    """
    tagged = np.isin(found.labels, photo.tags)
    lacking = [tag for tag in photo.tags if tag not in found.labels and found.top_scores[tag] > 0]
    boxes = np.concatenate([found.boxes[tagged], found.top_boxes[lacking]]) / (photo.size[::-1] * 2)
    labels = np.concatenate([found.labels[tagged], lacking]).astype(int)
    scores = np.concatenate([found.scores[tagged], found.top_scores[lacking]])
    areas = (shared := shared_areas(boxes)).diagonal()
    clashes = np.where(
        labels[:, None] == labels,
        shared > NESTED * np.minimum(areas[:, None], areas),
        shared > _SAME_IOU * (areas[:, None] + areas - shared),
    )
    relative = scores / found.top_scores[labels]
    is_object, covered = np.zeros(len(boxes), bool), set()
    for place in np.flatnonzero(relative >= doubtful):
        if (relative[place] >= sure or labels[place] not in covered) and not clashes[place, is_object].any():
            is_object[place] = True
            covered.add(labels[place])
    for label in set(labels) - covered:  # its only likely box is another class's too
        is_object[np.argmax(labels == label)] = True
    rows = np.column_stack([boxes, labels, is_object]).astype(np.float32)
    return rows[(relative >= doubtful) & (areas > 0)]


def relabelled(photo: Photo, found: Detections, before: np.ndarray) -> np.ndarray:
    """The student's own pseudo-boxes. A tag that it is not yet sure of keeps those it had ``before``."""
    rows = pseudo_boxes(photo, found, *_STUDENT_FLOORS)
    is_found = found.top_scores >= _MIN_STUDENT_SCORE
    return np.concatenate(
        [rows[is_found[rows[:, 4].astype(int)]], before[~is_found[before[:, 4].astype(int)]]]
    )


def with_drawn(photo: Photo, rows: np.ndarray) -> np.ndarray:
    """Put the drawn boxes in place of the pseudo-boxes of their classes. Difficult ones may be objects."""
    if (drawn := photo.drawn) is None:
        return rows
    own = np.column_stack([drawn.boxes / (photo.size[::-1] * 2), drawn.labels, ~drawn.difficult])
    return np.concatenate([own.astype(np.float32), rows[~np.isin(rows[:, 4], drawn.labels)]])
