"""Angular margins and the classification head that uses them."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from ..ops.checks import check_choice, check_count, check_number
from ..ops.margin import checked_margin, combined_margin
from ..ops.margin_softmax import check_head_inputs, cosines, margin_softmax_loss
from ..ops.reduction import REDUCTIONS

_SCORES_A_CHUNK = 2**24


class CombinedMargin(nn.Module):
    """:func:`fulgurite.functional.combined_margin` as a module, for a head of your own."""

    def __init__(self, *, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0, slope: str = "clamped") -> None:
        super().__init__()
        self.m1, self.m2, self.m3, _ = checked_margin(m1, m2, m3, slope)
        self.slope = slope

    def forward(self, cosine: Tensor, labels: Tensor) -> Tensor:
        return combined_margin(cosine, labels, m1=self.m1, m2=self.m2, m3=self.m3, slope=self.slope)

    def extra_repr(self) -> str:
        return f"m1={self.m1}, m2={self.m2}, m3={self.m3}, slope={self.slope!r}"


class MarginSoftmaxLoss(nn.Module):
    """Class centres and :func:`fulgurite.functional.margin_softmax_loss` over them.

    Give its parameters to the optimizer along with the backbone's. The defaults are no margin;
    :meth:`arcface`, :meth:`cosface` and :meth:`sphereface` set the published ones.

    Attributes:
        centers: One row a class, ``[num_classes, embedding_size]``, drawn from N(0, 0.01²).
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        scale: float = 64.0,
        m1: float = 1.0,
        m2: float = 0.0,
        m3: float = 0.0,
        slope: str = "clamped",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_count("num_classes", num_classes)
        check_count("embedding_size", embedding_size)
        check_number("scale", scale, above=0)
        check_choice("reduction", reduction, REDUCTIONS)
        self.m1, self.m2, self.m3, _ = checked_margin(m1, m2, m3, slope)
        self.num_classes, self.embedding_size = int(num_classes), int(embedding_size)
        self.scale, self.slope, self.reduction = float(scale), slope, reduction
        self.centers = nn.Parameter(torch.empty(num_classes, embedding_size))
        self.reset_parameters()

    @classmethod
    def arcface(cls, num_classes: int, embedding_size: int, *, m2: float = 0.5, **settings: Any) -> Self:
        return cls(num_classes, embedding_size, m2=m2, **settings)

    @classmethod
    def cosface(cls, num_classes: int, embedding_size: int, *, m3: float = 0.4, **settings: Any) -> Self:
        return cls(num_classes, embedding_size, m3=m3, **settings)

    @classmethod
    def sphereface(cls, num_classes: int, embedding_size: int, *, m1: float = 1.35, **settings: Any) -> Self:
        return cls(num_classes, embedding_size, m1=m1, **settings)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.centers, std=0.01)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Give the loss of ``[B, embedding_size]`` embeddings; a negative label ignores its row."""
        return margin_softmax_loss(
            embeddings,
            self.centers,
            labels,
            scale=self.scale,
            m1=self.m1,
            m2=self.m2,
            m3=self.m3,
            slope=self.slope,
            reduction=self.reduction,
        )

    def logits(self, embeddings: Tensor) -> Tensor:
        """Give the scaled cosines without a margin, ``[B, num_classes]``."""
        check_head_inputs(embeddings, self.centers)
        return self.scale * cosines(embeddings, self.centers)

    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Give what ``logits(embeddings).topk(k)`` would, in memory that does not grow with the classes.

        Returns:
            The logits and their classes, best first, each ``[B, k]``.
        """
        check_head_inputs(embeddings, self.centers)
        check_count("k", k)
        check_number("k", k, at_most=self.num_classes)
        step = max(_SCORES_A_CHUNK // max(embeddings.shape), k)
        best = cosines(embeddings, self.centers[:step]).topk(k)
        for start in range(step, self.num_classes, step):
            scores = cosines(embeddings, self.centers[start : start + step])
            scores, classes = scores.topk(min(k, scores.shape[1]))
            scores, order = torch.cat([best.values, scores], 1).topk(k)
            best = torch.return_types.topk(
                (scores, torch.cat([best.indices, classes + start], 1).gather(1, order))
            )
        return torch.return_types.topk((self.scale * best.values, best.indices))

    def extra_repr(self) -> str:
        margin = f"m1={self.m1}, m2={self.m2}, m3={self.m3}, slope={self.slope!r}"
        return f"{self.num_classes}, {self.embedding_size}, scale={self.scale}, {margin}"
