"""Average precision by the rules of the COCO challenge, as pycocotools computes it."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from .detections import DetectionMetric, precision_envelope, shared_areas

# In floats, as pycocotools has them: its 0.35 is a little above 7 / 20.
_OVERLAPS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_MAX_DETECTIONS = 100
# A detection's verdict has a bit for each overlap at which it is right, and above those for being ignored.
_IGNORED = len(_OVERLAPS)
_OBJECT = -1


class COCOAveragePrecision(DetectionMetric):
    """COCO's mAP: the mean over IoU 0.5, 0.55, …, 0.95 of the best precisions at recalls 0, 0.01, …, 1.

    By falling score, each of an image's best 100 detections of a class takes the unclaimed object that it
    overlaps most. Failing that, it is ignored if it can claim a difficult object or lies in a crowd.

    Detections of one score count in the order of their images. That is the order of ``index``, if one is
    given, as pycocotools goes by image id.

    ``compute()`` gives ``per_class``, NaN for a class whose objects are all difficult, crowds or absent, and
    the ``mean`` of the others.

    Args:
        num_classes: Labels run from 0 to ``num_classes - 1``, with none for the background.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    # With a state of its own name, no ``MetricCollection`` lets it share the rows of VOC's metrics.
    _state_dtypes: ClassVar = {
        "labels": torch.int64,
        "scores": torch.float32,
        "verdicts": torch.int32,
        "lengths": torch.int64,
        "index": torch.int64,
    }

    def _match(self, found: tuple[np.ndarray, ...], truth: tuple[np.ndarray, ...]) -> np.ndarray:
        (boxes, labels, scores), (objects, classes, difficult, iscrowd) = _best_of_each_class(found), truth
        crowd = iscrowd != 0
        ignored = crowd | (difficult != 0)
        overlaps = _overlaps(boxes, objects, crowd) * (labels[:, None] == classes)
        verdicts, easy = _judge(overlaps, ignored, crowd), classes[~ignored]
        to_recall = np.stack([easy, np.zeros(len(easy)), np.full(len(easy), _OBJECT)])
        return np.hstack([np.stack([labels, scores, verdicts]), to_recall])

    def _per_class(self, labels: Tensor, scores: Tensor, kinds: Tensor) -> Tensor:
        objects = labels[kinds == _OBJECT].bincount(minlength=self.num_classes).tolist()
        verdicts = self._ranked(labels, scores, kinds, (kinds != _OBJECT).nonzero()[:, 0])
        return torch.tensor(list(map(_average_precision, verdicts, objects)), dtype=torch.float64)


def _best_of_each_class(found: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Of detections that come best first."""
    if len(labels := found[1]) <= _MAX_DETECTIONS:
        return found
    kept = np.ones(len(labels), bool)
    for label in np.flatnonzero(np.bincount(labels) > _MAX_DETECTIONS):
        kept[np.flatnonzero(labels == label)[_MAX_DETECTIONS:]] = False
    return tuple(part[kept] for part in found)


def _overlaps(boxes: np.ndarray, objects: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """``[N, K]``: the IoU or, for a crowd, the share of the box that lies in it."""
    own, others = ((each[:, 2:] - each[:, :2]).prod(1) for each in (boxes, objects))
    shared = shared_areas(boxes, objects)
    whole = np.where(crowd, own[:, None], own[:, None] + others - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0)


def _judge(overlaps: np.ndarray, ignored: np.ndarray, crowd: np.ndarray) -> list[int]:
    """Each box's verdict. All ten overlaps are matched at once, as the bits of an integer.

    A box tries the objects that count before those that are ignored, each from the closest, and of two that
    are as close the later one.
    """
    boxes, objects = (overlaps >= _OVERLAPS[0]).nonzero()
    close = overlaps[boxes, objects]
    reached = (1 << np.searchsorted(_OVERLAPS, close, side="right")) - 1
    pairs = np.stack([boxes, objects, reached], 1)[np.lexsort((-objects, -close, ignored[objects], boxes))]
    verdicts, claimed = [0] * len(overlaps), [0] * len(crowd)
    for box, target, bits in pairs.tolist():
        taken = bits & ~(claimed[target] | verdicts[box] | verdicts[box] >> _IGNORED)
        verdicts[box] |= taken << _IGNORED if ignored[target] else taken
        claimed[target] |= 0 if crowd[target] else taken
    return verdicts


def _average_precision(verdicts: Tensor, objects: int) -> float:
    if objects == 0:
        return torch.nan
    places = np.searchsorted(np.arange(1, objects + 1) / objects, _RECALLS)
    bits = [1 << place for place in range(len(_OVERLAPS))]
    rights = (verdicts[(verdicts & (bit << _IGNORED)) == 0] & bit for bit in bits)
    return float(torch.stack([precision_envelope(right, objects)[places] for right in rights]).mean())
