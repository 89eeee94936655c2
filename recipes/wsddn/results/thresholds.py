"""Choose each class's score threshold from tags alone, and filter detections by it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..photos import Detections

_DEFAULT_THRESHOLD = 0.5
_FOLDS = 10
_CALIBRATED_RANGE = np.array([0.4, 0.8])
NESTED = 0.7  # the share of the smaller box that lies in the other, which touching objects stay under


def choose_thresholds(scores: np.ndarray, tagged: np.ndarray, is_calibrated: bool = False) -> np.ndarray:
    """Give each class the threshold at which "its top box scores above it" has the best F1 against the tags.

    It lies halfway between the last photo accepted and the next, or 0 if all are accepted. Of equally good
    ones the highest is taken. A class that no photo is tagged with, or whose tagged photos all score 0, gets
    the median of the other classes' thresholds, raised until no photo is accepted.

    Args:
        scores: Each photo's top score for each class, float32 ``[N, C]``.
        tagged: bool ``[N, C]``.
        is_calibrated: Scores tell how good a box is, as the student's do. A threshold then lies from 0.4 to
            0.8 of its class's median score: tags say nothing against a low one if every photo has the class,
            nor against a high one that loses a photo's other objects.

    Returns:
        float32 ``[C]``.
    """
    known = (tagged & (scores > 0)).any(0)
    thresholds = np.empty(scores.shape[1], np.float32)
    for label in np.flatnonzero(known):
        thresholds[label] = _best_threshold(scores[:, label], tagged[:, label])
        if is_calibrated:
            low, high = _CALIBRATED_RANGE * np.median(scores[tagged[:, label], label])
            thresholds[label] = np.clip(thresholds[label], low, high)
    usual = np.median(thresholds[known]) if known.any() else _DEFAULT_THRESHOLD
    thresholds[~known] = scores[:, ~known].max(0, initial=usual)
    return thresholds


def cross_validated(scores: np.ndarray, tagged: np.ndarray, is_calibrated: bool = False) -> np.ndarray:
    """Each photo's predicted tags, bool ``[N, C]``, at thresholds chosen on the nine folds that it is not in.

    The photos are dealt out to the folds in turn, since many sets are sorted by class.
    """
    predicted, folds = np.zeros_like(tagged), np.arange(len(scores)) % _FOLDS
    for fold in np.unique(folds):
        held = folds == fold
        predicted[held] = scores[held] > choose_thresholds(scores[~held], tagged[~held], is_calibrated)
    return predicted


def counts_by_threshold(scores: np.ndarray, tagged: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One class's distinct scores, falling; the photos that reach each; and the tagged ones among those."""
    levels, level, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    return -levels, counts.cumsum(), np.bincount(level, tagged).cumsum()


def _best_threshold(scores: np.ndarray, tagged: np.ndarray) -> np.float32:
    levels, accepted, right = counts_by_threshold(scores, tagged)
    best = np.argmax(right / (accepted + tagged.sum()) * (levels > 0))
    above, below = levels[best], levels[best + 1] if best + 1 < len(levels) else np.float32(0)
    middle = np.float32((above + below) / 2)
    return middle if middle < above else below  # neighbouring floats have nothing between them


def above_thresholds(
    found: Detections, thresholds: np.ndarray, tags: Sequence[int] | None = None
) -> Detections:
    """The boxes that score strictly above their class's threshold, ``[C]``, best first.

    A class's top box is among them even if the cap on detections left it out, so that a photo has a box of
    a class exactly when the tag metrics say so. Given ``tags``, only their classes have boxes, and each has
    its top box whatever that scores.
    """
    present = found.top_scores > thresholds if tags is None else np.isin(np.arange(len(thresholds)), tags)
    kept = (found.scores > thresholds[found.labels]) & present[found.labels]
    drawable = (found.top_boxes[:, 2:] > found.top_boxes[:, :2]).all(1)  # a photo may have had no proposals
    added = np.setdiff1d(np.flatnonzero(drawable & present), found.labels[kept])
    boxes = np.concatenate([found.boxes[kept], found.top_boxes[added]])
    scores = np.concatenate([found.scores[kept], found.top_scores[added]])
    labels = np.concatenate([found.labels[kept], added])
    order = np.argsort(-scores, kind="stable")
    return Detections(boxes[order], scores[order], labels[order], found.top_boxes, found.top_scores)


def without_nested(found: Detections, share: float) -> Detections:
    """Drop each box that has over ``share`` of its area, or of the other's, in a better one of its class.

    NMS lets those pass, and most are a part of the same object or a group around it.
    """
    boxes, kept, shared = found.boxes, list[int](), shared_areas(found.boxes)
    areas = shared.diagonal()
    nested = (shared > share * np.minimum(areas[:, None], areas)) & (found.labels[:, None] == found.labels)
    for place, others in enumerate(nested):
        if not others[kept].any():
            kept.append(place)
    return replace(found, boxes=boxes[kept], scores=found.scores[kept], labels=found.labels[kept])


def shared_areas(boxes: np.ndarray) -> np.ndarray:
    """The area that each two of the boxes have in common, ``[N, N]``. Their own are on the diagonal."""
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    return sides.clip(0).prod(2)
