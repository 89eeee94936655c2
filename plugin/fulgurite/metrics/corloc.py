"""Correct localisation, the weakly supervised detector's measure on its own training images."""

from torch import Tensor

from .detections import LOCATED, MISSED, DetectionMetric


class CorLoc(DetectionMetric):
    """CorLoc, the correct localisation rate of weakly supervised detection.

    Of the images that hold a class, it is the share whose top box for it overlaps an instance above IoU 0.5.
    Difficult instances count. An image with no box for the class is a miss, and of boxes that tie for the
    top score the first is taken. Crowds are no instances: an image is left out if it has only crowds of the
    class, or if its top box finds no instance and lies in one.

    ``compute()`` gives ``per_class``, NaN for a class that no image holds, and the ``mean`` of the others.

    Args:
        num_classes: Labels run from 0 to ``num_classes - 1``, with none for the background.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    def _per_class(self, labels: Tensor, scores: Tensor, kinds: Tensor) -> Tensor:
        located, missed = (
            labels[kinds == kind].bincount(minlength=self.num_classes).double() for kind in (LOCATED, MISSED)
        )
        return located / (located + missed)
