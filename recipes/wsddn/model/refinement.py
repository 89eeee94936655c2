"""OICR and MIST refinement: each head learns from pseudo-boxes that the stage before it scores best."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from fulgurite.functional import smooth_l1_loss

from .cscm import CSCMOutput
from .objectness import objectness
from .regions import Regions, Tags, encode_boxes
from .streams import Outputs

DELTA_STD = 0.25  # of the regression's outputs, in box sizes
_FOREGROUND_IOU, _NEAR_MISS_IOU = 0.5, 0.2  # IoU with a pseudo-box
_NMS_IOU = 0.2  # IoU between two pseudo-boxes
_MAX_PSEUDO_BOXES = 16  # a class and image
_CSCM, _CONFIDENCE = 0.1, 0.75  # their exponents beside objectness


@dataclass(frozen=True, kw_only=True)
class Refinement:
    """The loss of the H refinement heads. docs/wsddn.md explains the fields, the ``refinement`` settings."""

    heads: int = 3
    start_batch: int = 0
    top_share: float = 0.0
    floor: float = 0.0
    guided: bool = False
    objectness: bool = False
    balanced: bool = False
    near_miss_weight: float = 1.0
    regression: float = 0.0
    weight: float = 1.0

    def __post_init__(self) -> None:
        if min(self.heads, self.start_batch, self.near_miss_weight, self.regression, self.weight) < 0:
            raise ValueError("heads, start_batch, near_miss_weight, regression and weight must be 0 or more.")
        if not (0 <= self.top_share <= 1 and 0 <= self.floor <= 1):
            raise ValueError(f"top_share={self.top_share} and floor={self.floor} must be from 0 to 1.")

    def losses(
        self, outputs: Outputs, cscm: CSCMOutput | None, regions: Regions, tags: Tags
    ) -> dict[str, Tensor]:
        """Give the losses by name. ``cscm`` is None unless it is at work."""
        with torch.no_grad():
            teacher = self._teacher_scores(outputs, self.guidance(cscm, regions, tags), tags)
            boxes, scores, classes = _with_drawn(*self._pseudo_boxes(teacher, regions, tags), regions, tags)
            overlaps = box_iou(boxes, regions.boxes[:, None]).masked_fill(scores[..., None] < 0, -1)
            overlap, nearest = overlaps.max(2)  # [B, H, R]
            foreground = (overlap > _FOREGROUND_IOU) & regions.valid[:, None]
            labels = (
                classes.gather(1, nearest.flatten(1)).view_as(nearest).where(foreground, tags.labels.shape[1])
            )
            weights = self._weights(overlap, scores.gather(2, nearest), foreground, regions.valid[:, None])
            weights *= self.weight / len(weights)

        errors = F.cross_entropy(outputs.logits.flatten(0, 2), labels.flatten(), reduction="none")
        losses = {"refinement_loss": (errors * weights.flatten()).sum()}
        if self.regression:
            targets = boxes.gather(2, nearest[..., None].expand(-1, -1, -1, 4))
            deltas = encode_boxes(regions.boxes[:, None], targets) / DELTA_STD
            weights = weights * foreground * (self.regression * DELTA_STD)
            losses["regression_loss"] = smooth_l1_loss(
                outputs.deltas, deltas, beta=0.1, weight=weights[..., None], reduction="sum"
            )
        return losses

    def guidance(self, cscm: CSCMOutput | None, regions: Regions, tags: Tags) -> Tensor | None:
        """What multiplies the scores when pseudo-boxes are chosen, ``[B, R, K]``, if anything does."""
        if not self.guided or cscm is None:
            return None
        if not self.objectness:
            return cscm.values.clamp_min(0) + 1e-3
        fit = objectness(cscm.maps, regions.boxes, tags.present) * (cscm.values.clamp_min(0) + 0.05) ** _CSCM
        return fit if regions.confidence is None else fit * regions.confidence[..., None] ** _CONFIDENCE

    def _pseudo_boxes(self, scores: Tensor, regions: Regions, tags: Tags) -> tuple[Tensor, Tensor]:
        """Choose up to M pseudo-boxes for each head and class, by ``scores`` ``[B, H, K, R]`` of 0 or more.

        Returns:
            The boxes ``[B, H, K, M, 4]``, and their scores ``[B, H, K, M]``, negative where there is none.
        """
        usable = regions.valid[:, None, None] & tags.present[:, None, :, None]
        best, order = _stable_topk(scores.where(usable, -1), max(1, int(self.top_share * scores.shape[3])))
        images = torch.arange(len(order), device=order.device)[:, None, None, None]
        boxes = regions.boxes[images, order]
        if best.shape[3] == 1:
            return boxes, best
        quota = (self.top_share * regions.valid.sum(1)).long().clamp_min(1)[:, None, None, None]
        kept = (best >= self.floor * best[..., :1]) & (best > 0)
        kept &= torch.arange(best.shape[3], device=best.device) < quota
        kept &= (box_iou(boxes, boxes).triu(1) < _NMS_IOU).all(-2)
        best, places = _stable_topk(best.where(kept, -1), _MAX_PSEUDO_BOXES)
        return regions.boxes[images, order.gather(3, places)], best

    def _teacher_scores(self, outputs: Outputs, guidance: Tensor | None, tags: Tags) -> Tensor:
        """The scores from which each head's pseudo-boxes come, ``[B, H, K, R]``."""
        stages = torch.cat([outputs.scores[:, None], outputs.logits[:, :-1].softmax(3)[..., :-1]], 1)
        scores = tags.select(stages.flatten(1, 2)).unflatten(1, stages.shape[1:3])
        if guidance is not None:
            scores[:, 0] = 1 + 1e-3 * scores[:, 0]  # they only break ties, as where all weights are 1
            scores *= guidance[:, None]
        return scores.mT

    def _weights(self, overlap: Tensor, scores: Tensor, foreground: Tensor, valid: Tensor) -> Tensor:
        if not self.balanced:  # an image without tags has no pseudo-boxes, whose score reads −1
            return scores.abs() * valid / valid.sum(2, keepdim=True).clamp_min(1)
        background = (valid & ~foreground) * torch.where(overlap > _NEAR_MISS_IOU, self.near_miss_weight, 1.0)
        return F.normalize(foreground.float(), p=1, dim=2) + F.normalize(background, p=1, dim=2)


def _with_drawn(boxes: Tensor, scores: Tensor, regions: Regions, tags: Tags) -> tuple[Tensor, Tensor, Tensor]:
    """List the pseudo-boxes ``[B, H, K, M]`` by head, with drawn boxes in place of those of their classes.

    Returns:
        The boxes ``[B, H, N, 4]``, their scores ``[B, H, N]`` and their classes ``[B, N]``.
    """
    classes = tags.classes[..., None].expand(-1, -1, scores.shape[3]).flatten(1)
    if regions.drawn is None or (drawn := regions.drawn_for(tags)) is None:
        return boxes.flatten(2, 3), scores.flatten(2), classes
    scores, heads = scores.masked_fill(drawn.any(1)[:, None, :, None], -1), scores.shape[1]
    own_boxes = regions.boxes[:, None, : drawn.shape[1]].expand(-1, heads, -1, -1)
    own_scores = torch.where(drawn.any(2), 1.0, -1.0)[:, None].expand(-1, heads, -1)
    return (
        torch.cat([boxes.flatten(2, 3), own_boxes], 2),
        torch.cat([scores.flatten(2), own_scores], 2),
        torch.cat([classes, regions.drawn], 1),
    )


def _stable_topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As ``topk``, but of equal scores the first wins, so that padding cannot change the choice."""
    values, places = scores.sort(descending=True, stable=True)
    return values[..., :count], places[..., :count]
