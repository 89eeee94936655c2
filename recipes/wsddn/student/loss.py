"""The student's loss: quality focal loss on its scores, and generalised IoU on its boxes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .mosaic import Targets
from .network import cell_centres

_CENTRE = 0.6  # cells within this share of a box's half sides, from its centre, predict it
_BOX_WEIGHT = 2.0
_MIN_QUALITY = 0.1  # the least score that an object's cell is taught


def student_losses(logits: Tensor, boxes: Tensor, targets: Targets) -> dict[str, Tensor]:
    """Give ``loss`` and its parts, for the student's ``logits`` ``[B, N, C]`` and ``boxes`` ``[B, N, 4]``."""
    cells = cell_centres(side := math.isqrt(logits.shape[1]), logits.device)
    with torch.no_grad():
        matched, weights = assign(cells, 1 / side, targets)
        wanted = targets.boxes.gather(1, matched[..., None].expand(-1, -1, 4))
        is_class = F.one_hot(targets.labels.gather(1, matched), logits.shape[2]) * (weights > 0)[..., None]
    iou, generalised = _overlaps(boxes, wanted)
    quality = is_class * iou.detach().clamp_min(_MIN_QUALITY)[..., None]
    focal = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    focal = focal * (logits.sigmoid() - quality).square()
    focal = focal * torch.where(is_class > 0, weights[..., None], background_weights(cells, targets))
    total = weights.sum().clamp_min(len(logits))
    parts = {
        "class_loss": focal.sum() / total,
        "box_loss": _BOX_WEIGHT * ((1 - generalised) * weights).sum() / total,
    }
    return {"loss": parts["class_loss"] + parts["box_loss"]} | {name: x.detach() for name, x in parts.items()}


def assign(cells: Tensor, pitch: float, targets: Targets) -> tuple[Tensor, Tensor]:
    """Give each cell the smallest object that it is central to, ``[B, N]``, and a weight: 0 for none.

    An object's cells together weigh in proportion to the root of their number, so that small objects count.
    """
    low, high = targets.boxes[:, None].chunk(2, 3)
    offsets = (cells[:, None] - (low + high) / 2).abs() / ((high - low) / 2).clamp_min(pitch)
    is_central = (offsets < _CENTRE).all(3) & targets.is_object[:, None]
    area, matched = (high - low).prod(3).where(is_central, math.inf).min(2)
    is_matched = area.isfinite().float()
    counts = (F.one_hot(matched, targets.labels.shape[1]) * is_matched[..., None]).sum(1)
    weights = is_matched * counts.clamp_min(1).rsqrt().gather(1, matched)
    return matched, weights * (is_matched.sum() / weights.sum().clamp_min(1e-6))


def background_weights(cells: Tensor, targets: Targets) -> Tensor:
    """The weight with which each cell is taught that it does not predict each class, ``[B, N, C]``.

    It is 1 within an object of the class, else 0 within what may be one, and else that of the cell's photo.
    """
    one_hot = F.one_hot(targets.labels, targets.background.shape[2]).float()
    within = _within(cells, targets.boxes)
    in_object = (within * targets.is_object[:, None]) @ one_hot > 0
    of_photo = _within(cells, targets.tiles) @ targets.background
    return torch.where(in_object, 1.0, of_photo * (within @ one_hot == 0))


def _within(cells: Tensor, boxes: Tensor) -> Tensor:
    """1 where a cell ``[N, 2]`` lies in a box ``[B, M, 4]``: ``[B, N, M]``."""
    low, high = boxes[:, None].chunk(2, 3)
    return ((cells[:, None] >= low) & (cells[:, None] < high)).all(3).float()


def _overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs' IoU and generalised IoU. torchvision's loss gives only the latter, and waits for the GPU."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp_min(0).unbind(-1)
        return width * height

    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    union = area(low, high) + area(other_low, other_high) - shared + 1e-9
    hull = area(low.minimum(other_low), high.maximum(other_high)) + 1e-9
    return shared / union, shared / union - 1 + union / hull
