"""A sense of foreground that needs no tags."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOST_ATTENDED, _LEAST_ATTENDED = 0.025, 0.4  # shares of a photo's cells
_BACKGROUND_STEP = 8  # every so many of the latter are taken
_INVERSE_DECAY = 0.1


class Foreground(nn.Module):
    """A linear probe that tells the cells which a backbone attends to most from those it attends to least.

    Attention alone picks out parts, such as eyes. Fitted to many photos, the probe covers whole objects.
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
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import threadpool_limits

        cells, labels = [], []
        for features, attention in photos:
            ranked = features.flatten(1).T[attention.flatten().argsort(descending=True, stable=True)]
            most, least = (max(1, round(share * len(ranked))) for share in (_MOST_ATTENDED, _LEAST_ATTENDED))
            background = ranked[-least::_BACKGROUND_STEP]
            cells += [ranked[:most].float().cpu(), background.float().cpu()]
            labels += [1] * most + [0] * len(background)
        if not cells:
            return
        probe = LogisticRegression(C=_INVERSE_DECAY, class_weight="balanced", max_iter=1000)
        with threadpool_limits(1):  # quicker at this size, and the same bits on every rank
            probe.fit(torch.cat(cells).numpy(), labels)
        self.weight.copy_(torch.from_numpy(probe.coef_[0]))
        self.bias.fill_(float(probe.intercept_[0]))
