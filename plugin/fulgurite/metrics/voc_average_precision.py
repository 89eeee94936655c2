"""Average precision by the rules of the PASCAL VOC challenge."""

from typing import Any

import torch
from torch import Tensor

from .detections import OBJECT, RIGHT, WRONG, DetectionMetric, precision_envelope


class VOCAveragePrecision(DetectionMetric):
    """PASCAL VOC's mAP, at IoU above 0.5. COCO's AP at 0.5 has other rules, and differs.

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
        wrong_first = torch.cat([(kinds == kind).nonzero()[:, 0] for kind in (WRONG, RIGHT)])
        verdicts = self._ranked(labels, scores, kinds == RIGHT, wrong_first)
        return torch.stack(list(map(self._average_precision, verdicts, objects)))

    def _average_precision(self, right: Tensor, objects: int) -> Tensor:
        if objects == 0:
            return torch.tensor(torch.nan, dtype=torch.float64)
        envelope = precision_envelope(right, objects)
        if not self.eleven_point:
            return envelope.mean()
        needed = (torch.arange(11) * objects + 9) // 10  # in integers, as 3 × 0.1 is above 3 / 10 in floats
        return envelope[needed.clamp(min=1) - 1].mean()
