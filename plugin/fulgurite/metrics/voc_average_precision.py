"""Average precision by the rules of the PASCAL VOC challenge."""

from typing import Any

import torch
from torch import Tensor

from .detections import OBJECT, RIGHT, DetectionMetric


class VOCAveragePrecision(DetectionMetric):
    """PASCAL VOC's mAP, at IoU above 0.5. torchmetrics' ``map_50`` follows COCO's rule, and differs.

    By falling score, a detection takes the object of its class that it overlaps most, claimed or not. It is
    ignored if that is difficult, right if that is unclaimed, and else wrong. Detections of one score count
    as one step of the curve, so the order of images and ranks changes nothing.

    A crowd is no object. As in COCO, a detection that would be wrong is ignored if at least half of it lies
    in a crowd of its class.

    ``compute()`` gives ``per_class``, NaN for a class whose objects are all difficult or absent, and the
    ``mean`` of the others.

    Args:
        num_classes: Labels run from 0 to ``num_classes - 1``, with none for the background.
        eleven_point: VOC2007's mean of the best precisions at recalls of at least 0, 0.1, …, 1. False
            gives the area under the whole curve's envelope, as from 2010 on.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    def __init__(self, num_classes: int, *, eleven_point: bool = True, **kwargs: Any) -> None:
        super().__init__(num_classes, **kwargs)
        self.eleven_point = eleven_point

    def _per_class(self, labels: Tensor, scores: Tensor, kinds: Tensor) -> Tensor:
        objects = labels[kinds == OBJECT].bincount(minlength=self.num_classes).tolist()
        order = (kinds <= RIGHT).nonzero()[:, 0]
        for key in (kinds, -scores, labels):  # by class, then by falling score, then the wrong ones first
            order = order[key[order].argsort(stable=True)]
        verdicts = (kinds[order] == RIGHT).split(labels[order].bincount(minlength=self.num_classes).tolist())
        return torch.stack(list(map(self._average_precision, verdicts, objects)))

    def _average_precision(self, right: Tensor, objects: int) -> Tensor:
        if objects == 0:
            return torch.tensor(torch.nan, dtype=torch.float64)
        ranks = right.nonzero()[:, 0] + 1
        precision = torch.zeros(objects, dtype=torch.float64)  # on finding the first, second, … object
        precision[: len(ranks)] = torch.arange(1, len(ranks) + 1, dtype=torch.float64) / ranks
        envelope = precision.flip(0).cummax(0).values.flip(0)
        if not self.eleven_point:
            return envelope.mean()
        needed = (torch.arange(11) * objects + 9) // 10  # in integers, as 3 × 0.1 is above 3 / 10 in floats
        return envelope[needed.clamp(min=1) - 1].mean()
