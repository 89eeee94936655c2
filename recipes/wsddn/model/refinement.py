"""OICR and MIST refinement: each head learns from pseudo-boxes that the stage before it scores best."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from fulgurite import SmoothL1Loss

from .regions import Regions, Tags, encode_boxes
from .streams import Outputs

DELTA_STD = 0.25  # of the regression's outputs, in box sizes
_FOREGROUND_IOU, _NEAR_MISS_IOU = 0.5, 0.2  # IoU with a pick
_NMS_IOU = 0.2  # IoU between two picks
_MAX_PSEUDO_BOXES = 16  # a class and image


class PseudoBoxes(NamedTuple):
    """Up to M boxes that stand for each of K classes: ``[B, H, K, M, 4]`` and ``[B, H, K, M]``."""

    boxes: Tensor
    scores: Tensor  # negative where there is no pick


class Refinement(nn.Module):
    """The loss of the refinement heads, from the ``refinement`` settings.

    Args:
        heads: H; 0 for none.
        start_batch: The first training batch in which they learn, counting from 0.
        top_share: The share of an image's boxes, the best, that may be picked for a class. 0 is OICR's one
            box. MIST takes 0.15, less any with an IoU of 0.2 or more to a better one.
        floor: Picks that score under this share of the best one are dropped too.
        guided: The first head picks by CSCM's weights and not by WSDDN's scores, and the others by their
            stage's scores times those weights.
        balanced: An image's foreground boxes together weigh 1, and so do its background boxes. Otherwise
            each box weighs its nearest pick's score over the number of boxes, as published.
        near_miss_weight: If balanced, that of a background box with an IoU above 0.2, relative to the others.
        regression: Weight of the loss that moves the foreground boxes onto their picks; 0 for none.
        weight: Of all this, relative to the loss on the tags.
    """

    def __init__(
        self,
        *,
        heads: int = 3,
        start_batch: int = 0,
        top_share: float = 0.0,
        floor: float = 0.0,
        guided: bool = False,
        balanced: bool = False,
        near_miss_weight: float = 1.0,
        regression: float = 0.0,
        weight: float = 1.0,
    ) -> None:
        super().__init__()
        if min(heads, start_batch, near_miss_weight, regression, weight) < 0:
            raise ValueError("heads, start_batch, near_miss_weight, regression and weight must be 0 or more.")
        if not (0 <= top_share <= 1 and 0 <= floor <= 1):
            raise ValueError(f"top_share={top_share} and floor={floor} must be from 0 to 1.")
        self.heads, self.start_batch, self.top_share, self.floor = heads, start_batch, top_share, floor
        self.guided, self.balanced, self.near_miss_weight = guided, balanced, near_miss_weight
        self.regression, self.weight = regression, weight
        self.distance = SmoothL1Loss(beta=0.1, reduction="sum")

    def forward(
        self, outputs: Outputs, contrast: Tensor | None, regions: Regions, tags: Tags
    ) -> dict[str, Tensor]:
        """Give the losses by name. ``contrast`` is CSCM's ``[B, R, K]``, if it is at work."""
        with torch.no_grad():
            pseudo_boxes = self.mine_pseudo_boxes(
                self._teacher_scores(outputs, contrast, tags), regions, tags
            )
            boxes, scores = pseudo_boxes.boxes.flatten(2, 3), pseudo_boxes.scores.flatten(2)
            overlaps = box_iou(boxes, regions.boxes[:, None]).masked_fill(scores[..., None] < 0, -1)
            overlap, nearest = overlaps.max(2)  # [B, H, R]
            foreground = (overlap > _FOREGROUND_IOU) & regions.valid[:, None]
            classes = tags.classes.gather(1, nearest.flatten(1) // pseudo_boxes.scores.shape[3]).view_as(
                nearest
            )
            labels = classes.where(foreground, tags.labels.shape[1])
            weights = self._weights(overlap, scores.gather(2, nearest), foreground, regions.valid[:, None])
            weights *= self.weight / len(weights)

        errors = F.cross_entropy(outputs.logits.flatten(0, 2), labels.flatten(), reduction="none")
        losses = {"refinement_loss": (errors * weights.flatten()).sum()}
        if self.regression:
            targets = boxes.gather(2, nearest[..., None].expand(-1, -1, -1, 4))
            deltas = encode_boxes(regions.boxes[:, None], targets) / DELTA_STD
            weights = weights * foreground * (self.regression * DELTA_STD)
            losses["regression_loss"] = self.distance(outputs.deltas, deltas, weights[..., None])
        return losses

    def mine_pseudo_boxes(self, scores: Tensor, regions: Regions, tags: Tags) -> PseudoBoxes:
        """Pick each head's pseudo-boxes by ``scores`` ``[B, H, K, R]``, which are 0 or more."""
        usable = regions.valid[:, None, None] & tags.present[:, None, :, None]
        best, order = _stable_topk(scores.where(usable, -1), max(1, int(self.top_share * scores.shape[3])))
        images = torch.arange(len(order), device=order.device)[:, None, None, None]
        boxes = regions.boxes[images, order]
        if best.shape[3] == 1:
            return PseudoBoxes(boxes, best)
        quota = (self.top_share * regions.valid.sum(1)).long().clamp_min(1)[:, None, None, None]
        kept = (torch.arange(best.shape[3], device=best.device) < quota) & (
            best >= self.floor * best[..., :1]
        )
        kept &= (box_iou(boxes, boxes).triu(1) < _NMS_IOU).all(-2)
        best, places = _stable_topk(best.where(kept, -1), _MAX_PSEUDO_BOXES)
        return PseudoBoxes(regions.boxes[images, order.gather(3, places)], best)

    def _teacher_scores(self, outputs: Outputs, contrast: Tensor | None, tags: Tags) -> Tensor:
        """The scores from which each head's picks come, ``[B, H, K, R]``."""
        stages = torch.cat([outputs.scores[:, None], outputs.logits[:, :-1].softmax(3)[..., :-1]], 1)
        scores = tags.select(stages.flatten(1, 2)).unflatten(1, stages.shape[1:3])
        if self.guided and contrast is not None:
            scores[:, 0] = 1 + 1e-3 * scores[:, 0]  # they only break ties, as where all weights are 1
            scores *= contrast.clamp_min(0)[:, None] + 1e-3
        return scores.mT

    def _weights(self, overlap: Tensor, scores: Tensor, foreground: Tensor, valid: Tensor) -> Tensor:
        if not self.balanced:  # an image without tags has no picks, whose score reads −1
            return scores.abs() * valid / valid.sum(2, keepdim=True).clamp_min(1)
        background = (valid & ~foreground) * torch.where(overlap > _NEAR_MISS_IOU, self.near_miss_weight, 1.0)
        return F.normalize(foreground.float(), p=1, dim=2) + F.normalize(background, p=1, dim=2)


def _stable_topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As ``topk``, but of equal scores the first wins, so that padding cannot change the choice."""
    values, places = scores.sort(descending=True, stable=True)
    return values[..., :count], places[..., :count]
