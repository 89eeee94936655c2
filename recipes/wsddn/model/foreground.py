"""A sense of foreground that needs no tags."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .objectness import overlap_with_cells

_MOST_ATTENDED, _LEAST_ATTENDED = 0.1, 0.5  # shares of a photo's cells
_CONTRAST = 4.0  # between the logits of the two centroids


class Foreground(nn.Module):
    """A nearest-centroid classifier of the cells that a backbone attends to most, against the least.

    Attention alone picks out parts, such as eyes, and whatever else stands out in one photo. Averaged over
    many photos, it gives whole objects of the kinds that those photos share. A class with drawn boxes
    has the cells in and outside those as its centroids instead.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(num_classes, channels))
        self.register_buffer("bias", torch.zeros(num_classes))

    def forward(self, features: Tensor) -> Tensor:
        """Logits ``[C, h, w]`` of one image's ``[channels, h, w]``."""
        return (features.permute(1, 2, 0) @ self.weight.T.to(features.dtype) + self.bias).permute(2, 0, 1)

    def fit(self, photos: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit all classes to each photo's features ``[channels, h, w]`` and attention ``[h, w]``."""
        centroids = []
        for features, attention in photos:
            ranked = features.flatten(1).T[attention.flatten().argsort(descending=True, stable=True)].float()
            most, least = (max(1, round(share * len(ranked))) for share in (_MOST_ATTENDED, _LEAST_ATTENDED))
            centroids.append(torch.stack([ranked[:most].mean(0), ranked[-least:].mean(0)]))
        if centroids:
            self._place(slice(None), centroids)

    def fit_drawn(self, photos: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Fit some classes to each photo's features, drawn boxes ``[D, 4]`` as fractions, and labels."""
        centroids = defaultdict(list)
        for features, boxes, labels in photos:
            rows = overlap_with_cells(boxes[:, 1], boxes[:, 3], features.shape[1])
            columns = overlap_with_cells(boxes[:, 0], boxes[:, 2], features.shape[2])
            for label in labels.unique().tolist():
                inside = (rows[labels == label, :, None] * columns[labels == label, None]).sum(0)
                if (inside == 0).any():
                    weights = torch.stack([inside, (inside == 0).float()])[:, None]
                    centroids[label].append((features * weights).sum((2, 3)) / weights.sum((2, 3)))
        for label, own in centroids.items():
            self._place(label, own)

    def _place(self, classes: int | slice, centroids: list[Tensor]) -> None:
        """Put the boundary halfway between the mean foreground and background, ``[2, channels]`` a photo."""
        foreground, background = torch.stack(centroids).mean(0)
        direction = foreground - background
        self.weight[classes] = weight = _CONTRAST * direction / direction.square().sum().clamp_min(1e-12)
        self.bias[classes] = -(weight * (foreground + background)).sum() / 2
