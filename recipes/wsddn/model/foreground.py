"""A sense of foreground that needs no tags."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOST_ATTENDED, _LEAST_ATTENDED = 0.1, 0.5  # shares of a photo's cells
_CONTRAST = 4.0  # between the logits of the two centroids


class Foreground(nn.Module):
    """A nearest-centroid classifier of the cells that a backbone attends to most, against the least.

    Attention alone picks out parts, such as eyes, and whatever else stands out in one photo. Averaged over
    many photos, it gives whole objects of the kinds that those photos share.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(channels))
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        """Logits ``[1, h, w]`` of one image's ``[channels, h, w]``."""
        return (features.permute(1, 2, 0) @ self.weight.to(features.dtype) + self.bias)[None]

    def fit(self, photos: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit it to each photo's features ``[channels, h, w]`` and attention ``[h, w]``."""
        centroids = []
        for features, attention in photos:
            ranked = features.flatten(1).T[attention.flatten().argsort(descending=True, stable=True)].float()
            most, least = (max(1, round(share * len(ranked))) for share in (_MOST_ATTENDED, _LEAST_ATTENDED))
            centroids.append(torch.stack([ranked[:most].mean(0), ranked[-least:].mean(0)]))
        if centroids:
            foreground, background = torch.stack(centroids).mean(0)
            direction = foreground - background
            self.weight.copy_(_CONTRAST * direction / direction.square().sum().clamp_min(1e-12))
            self.bias.copy_(-(self.weight * (foreground + background)).sum() / 2)
