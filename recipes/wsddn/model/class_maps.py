"""Class activation maps, learned or from gradients: ``[B, K, size, size]`` with a maximum of 1.

Every image is stretched to the same square. CSCM compares the boxes of one image by counts and areas, which
a stretch scales alike, and so a batch needs no padding.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .foreground import Foreground
from .objectness import overlap_with_cells
from .regions import Regions, Tags

_GRID = 40  # cells a side on which the learned map is trained and smoothed


class LearnedMap(nn.Module):
    """A linear layer on the features, trained on the tags.

    Args:
        top_share: The mean of this share of the cells, the highest, must tell whether a class is present.
        bottom_share: That of the lowest must say no even if it is, which keeps a map from filling the image.
        smoothing: Temperature at which cells of like features share their logits; 0 for none.
        foreground: Those shares are chosen with a prior for the foreground, which must be fitted. Tags
            alone cannot tell an object from a backdrop that all of its photos have.
    """

    def __init__(
        self,
        channels: int,
        num_classes: int,
        top_share: float,
        bottom_share: float,
        smoothing: float,
        foreground: bool = False,
    ) -> None:
        super().__init__()
        self.foreground = Foreground(channels, num_classes) if foreground else None
        self.top, self.bottom = (math.ceil(share * _GRID**2) for share in (top_share, bottom_share))
        self.smoothing = smoothing
        self.linear = nn.Linear(channels, num_classes)
        nn.init.normal_(self.linear.weight, std=1e-3)
        nn.init.constant_(self.linear.bias, -2)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Logits ``[B, C, cells]``."""
        return _on_grid([self.linear(x.permute(1, 2, 0)).permute(2, 0, 1) for x in features])

    def loss(self, logits: Tensor, features: Sequence[Tensor], regions: Regions, tags: Tags) -> Tensor:
        """Binary cross-entropy on the tags and drawn boxes, summed over classes and averaged over images."""
        ranked = logits.detach()
        if self.foreground:
            prior = _on_grid([self.foreground(x.detach()) for x in features])
            ranked = ranked + prior * tags.labels[..., None]
        highest = logits.gather(2, ranked.topk(self.top, sorted=False).indices).mean(2)
        losses = F.binary_cross_entropy_with_logits(highest, tags.labels, reduction="none")
        absent = (losses * (1 - tags.labels)).sum()
        logits, ranked = (tags.select(x.mT).mT for x in (logits, ranked))
        present = losses.gather(1, tags.classes)
        if self.bottom:
            lowest = logits.gather(2, ranked.topk(self.bottom, largest=False, sorted=False).indices)
            present = present + F.softplus(lowest.mean(2))
        if (drawn := regions.drawn_for(tags)) is not None:
            present = self._drawn_loss(logits, regions.boxes[:, : drawn.shape[1]], drawn).where(
                drawn.any(1), present
            )
        return (absent + (present * tags.present).sum()) / len(logits)

    def _drawn_loss(self, logits: Tensor, boxes: Tensor, drawn: Tensor) -> Tensor:
        """``[B, K]``: the cells in a class's drawn boxes must say yes, and the highest outside them no."""
        columns, rows = (overlap_with_cells(boxes[..., :2], boxes[..., 2:], _GRID) * _GRID).unbind(2)
        inside = (
            torch.einsum("brk,brh,brw->bkhw", drawn.float(), rows, columns).flatten(2).float().clamp_max(1)
        )
        found = (F.softplus(-logits) * inside).sum(2) / inside.sum(2).clamp_min(1e-6)
        return found + (F.softplus(logits) * (inside == 0)).topk(self.top, sorted=False).values.mean(2)

    @torch.no_grad()
    def maps(self, logits: Tensor, features: Sequence[Tensor], tags: Tags, size: int) -> Tensor:
        logits = tags.select(logits.mT).mT
        if self.smoothing:
            cells = F.normalize(_on_grid(features), dim=1)
            logits = (logits @ (cells.mT @ cells / self.smoothing).softmax(2).mT).float()
        logs = F.logsigmoid(F.interpolate(logits.unflatten(2, (_GRID, _GRID)), size, mode="bilinear"))
        return (logs - logs.amax((2, 3), keepdim=True)).exp()


def gradient_maps(probabilities: Tensor, images: Sequence[Tensor], size: int) -> Tensor:
    """|∂p/∂image|, the largest over the colours. It costs a backward pass for each of the K.

    Args:
        probabilities: ``[B, K]``, computed from ``images``.
        images: A ``[1, 3, H, W]`` for each of the B.
    """
    maps = []
    for column in (probabilities + 1e-20).log().unbind(1):  # the same direction as p's, without underflow
        gradients = torch.autograd.grad(column.sum(), list(images), retain_graph=True)
        strengths = [gradient.float().abs().amax(1, keepdim=True) for gradient in gradients]
        maps.append(torch.cat([F.interpolate(x, size, mode="nearest-exact") for x in strengths]))
    stacked = torch.cat(maps, 1)
    return stacked / stacked.amax((2, 3), keepdim=True).clamp_min(1e-30)


def _on_grid(planes: Sequence[Tensor]) -> Tensor:
    """Resize each ``[C, h, w]`` to the grid, giving ``[B, C, cells]``.

    Channels-last, since CUDA resizes the other layout with a mere thread for each output pixel.
    """
    images = [x.permute(1, 2, 0).float().contiguous()[None].permute(0, 3, 1, 2) for x in planes]
    return torch.cat([F.interpolate(x, _GRID, mode="bilinear").flatten(2) for x in images])
