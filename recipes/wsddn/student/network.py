"""The student: a backbone and a small convolutional head, in which every cell predicts a box, as in FCOS."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.trunk import Trunk

_WIDTHS = (32, 256)  # the head is as wide as the backbone, within these
_DILATIONS = (1, 2, 4, 8)
_PRIOR = 0.01  # each class's score before training
_TYPICAL_DISTANCE, _MAX_LOG_DISTANCE = 4, 4  # from a cell to its box's sides, in cells, and times that


class Student(nn.Module):
    """Maps normalised square images to a score for each cell and class, and a box for each cell.

    Args:
        trunk: It is copied, so that the first stage keeps its own.
        frozen: Only the head learns.

    Attributes:
        thresholds: Each class's least score for ``predict``, ``[C]``, as the last validation chose them.
    """

    thresholds: Tensor

    def __init__(self, trunk: Trunk, num_classes: int, *, frozen: bool) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(trunk)
        if frozen != trunk.frozen:  # else a backbone's fixed first layers stay so
            self.backbone.requires_grad_(not frozen)
        self.head = _Head(trunk.channels, num_classes)
        self.register_buffer("thresholds", torch.full((num_classes,), 0.5))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give the logits ``[B, N, C]``, and the boxes ``[B, N, 4]`` as fractions of the image, unclipped."""
        logits, distances = self.head(self.backbone(images))
        centres, unit = cell_centres(logits.shape[2], images.device), _TYPICAL_DISTANCE / logits.shape[2]
        distances = unit * distances.flatten(2).mT.float().clamp_max(_MAX_LOG_DISTANCE).exp()
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2)
        return logits.flatten(2).mT.float(), boxes


class _Head(nn.Module):
    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        width = min(max(channels, _WIDTHS[0]), _WIDTHS[1])
        self.inlet = nn.Conv2d(channels, width, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, padding=d, dilation=d) for d in _DILATIONS)
        self.norm = nn.LayerNorm(width)
        self.classes, self.distances = nn.Linear(width, num_classes), nn.Linear(width, 4)
        for layer, bias in ((self.classes, math.log(_PRIOR / (1 - _PRIOR))), (self.distances, 0)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self.inlet(features.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            x = x + F.gelu(block(x))
        x = self.norm(x.permute(0, 2, 3, 1))
        return self.classes(x).permute(0, 3, 1, 2), self.distances(x).permute(0, 3, 1, 2)


def cell_centres(side: int, device: torch.device) -> Tensor:
    """x, y of a square's cells, row by row, as fractions: ``[side², 2]``."""
    axis = (torch.arange(side, device=device) + 0.5) / side
    return torch.stack([axis.repeat(side), axis[:, None].expand(side, side).flatten()], 1)
