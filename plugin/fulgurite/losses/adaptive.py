"""Heads that give each sample a margin of its own: AdaFace, MagFace and ElasticFace."""

from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.backend import working_dtype
from ..ops.checks import check_flag, check_number, checked_labels
from .margin import MarginSoftmaxLoss, SampleMargins

_INITIAL_STATS = {"norm_mean": 20.0, "norm_deviation": 100.0}


class AdaFaceLoss(MarginSoftmaxLoss):
    """AdaFace: the margin follows an embedding's norm, which stands for the quality of its image.

    With q = clip(concentration · (norm − mean) / (deviation + 0.001), ±1), a sample has m2 = −margin · q
    and m3 = margin · (1 + q). No gradient flows through q.

    Args:
        margin: The paper's m.
        concentration: The paper's h. At 0.333, q reaches ±1 three deviations from the mean.
        momentum: The share of each training batch in the running statistics, as in batch normalisation.
        num_classes, embedding_size, scale, slope, reduction, sub_centers, sharded, sample_rate:
            As for :class:`MarginSoftmaxLoss`.

    Attributes:
        norm_mean, norm_deviation: The running statistics, from 20 and 100. They stay float32 in a 16-bit
            model, whose rounding would swallow their updates.
    """

    norm_mean: Tensor
    norm_deviation: Tensor
    _repr_names = "margin", "concentration", "momentum", "scale"

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        margin: float = 0.4,
        concentration: float = 0.333,
        momentum: float = 0.01,
        scale: float = 64.0,
        slope: str = "clamped",
        reduction: str = "mean",
        sub_centers: int = 1,
        sharded: bool = False,
        sample_rate: float = 1.0,
    ) -> None:
        check_number("margin", margin, at_least=0)
        check_number("concentration", concentration, at_least=0)
        check_number("momentum", momentum, at_least=0, at_most=1)
        super().__init__(
            num_classes,
            embedding_size,
            scale=scale,
            slope=slope,
            reduction=reduction,
            sub_centers=sub_centers,
            sharded=sharded,
            sample_rate=sample_rate,
        )
        self.margin, self.concentration, self.momentum = float(margin), float(concentration), float(momentum)
        for name, value in _INITIAL_STATS.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, buffer in self.named_buffers():
            buffer.fill_(_INITIAL_STATS[name])

    def _sample_margins(self, embeddings: Tensor, labels: Tensor) -> SampleMargins:
        norms = _norms(self, embeddings.detach(), labels)
        if self.training:
            self._update_running_stats(norms.float(), labels)
        quality = (self.concentration * (norms - self.norm_mean) / (self.norm_deviation + 1e-3)).clamp(-1, 1)
        return SampleMargins(-self.margin * quality, self.margin * (1 + quality))

    def _update_running_stats(self, norms: Tensor, labels: Tensor) -> None:
        """Move the running statistics towards those of the batch, where it has any."""
        counted = (labels >= 0) & norms.isfinite()
        count = counted.sum(dtype=torch.float32)
        mean = norms.where(counted, 0).sum() / count
        squares = (norms - mean).where(counted, 0).square().sum()
        if self.sharded and (shard := self._ensure_shard()).world_size > 1:
            # Each rank's squares are about its own mean: about zero, they would cancel in float32.
            table = norms.new_zeros(shard.world_size, 3)
            table[shard.rank] = torch.stack([count, mean.where(count > 0, 0), squares])
            dist.all_reduce(table)
            counts, means, own_squares = table.unbind(1)
            count = counts.sum()
            mean = (counts * means).sum() / count
            squares = (own_squares + counts * (means - mean).square()).sum()
        deviation = (squares / (count - 1).clamp_min(0)).sqrt()
        for running, new in (self.norm_mean, mean), (self.norm_deviation, deviation):
            running.lerp_(new.where(new.isfinite(), running), self.momentum)  # too few rows gave 0 / 0

    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        before = dict(self.named_buffers())
        super()._convert(fn, recurse)
        for name, buffer in list(self.named_buffers()):
            if buffer.dtype != torch.float32:
                setattr(self, name, before[name].to(buffer.device, torch.float32))
        return self


class MagFaceLoss(MarginSoftmaxLoss):
    """MagFace: a longer embedding gets a larger m2 and a smaller penalty, so its norm learns its quality.

    The norm a is clamped to its range, over which m2 rises linearly. Each row's loss gains
    regularization · (a / max_norm² + 1 / a). The gradient flows through both.

    Args:
        min_margin, max_margin: m2 at either end of the range.
        min_norm, max_norm: The range.
        regularization: The paper's λ.
        easy_margin: As in the authors' code, a sample gets its margin only within 90° of its centre.
        num_classes, embedding_size, scale, slope, reduction, sub_centers, sharded, sample_rate:
            As for :class:`MarginSoftmaxLoss`.
    """

    _repr_names = "min_margin", "max_margin", "min_norm", "max_norm", "regularization", "easy_margin", "scale"

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        min_margin: float = 0.45,
        max_margin: float = 0.8,
        min_norm: float = 10.0,
        max_norm: float = 110.0,
        regularization: float = 35.0,
        easy_margin: bool = True,
        scale: float = 64.0,
        slope: str = "clamped",
        reduction: str = "mean",
        sub_centers: int = 1,
        sharded: bool = False,
        sample_rate: float = 1.0,
    ) -> None:
        check_number("min_margin", min_margin, at_least=0)
        check_number("max_margin", max_margin, at_least=min_margin)
        check_number("min_norm", min_norm, above=0)
        check_number("max_norm", max_norm, above=min_norm)
        check_number("regularization", regularization, at_least=0)
        check_flag("easy_margin", easy_margin)
        super().__init__(
            num_classes,
            embedding_size,
            scale=scale,
            slope=slope,
            reduction=reduction,
            sub_centers=sub_centers,
            sharded=sharded,
            sample_rate=sample_rate,
        )
        self.min_margin, self.max_margin = float(min_margin), float(max_margin)
        self.min_norm, self.max_norm = float(min_norm), float(max_norm)
        self.regularization, self.easy_margin = float(regularization), easy_margin

    def _sample_margins(self, embeddings: Tensor, labels: Tensor) -> SampleMargins:
        norms = _norms(self, embeddings, labels).clamp(self.min_norm, self.max_norm)
        rise = (self.max_margin - self.min_margin) / (self.max_norm - self.min_norm)
        penalty = self.regularization * (norms / self.max_norm**2 + 1 / norms)
        return SampleMargins(self.min_margin + rise * (norms - self.min_norm), 0.0, penalty)


class ElasticFaceLoss(MarginSoftmaxLoss):
    """ElasticFace: in training each sample draws its margin from a normal distribution.

    In eval mode it gets the mean. The draws come from torch's global generator, as dropout's do.

    Args:
        m2: The mean added to the angle: 0.5 by default, or 0 if ``m3`` is set.
        m3: The mean subtracted from the cosine. A margin of 0 is not drawn.
        deviation: The standard deviation of the draws.
        num_classes, embedding_size, scale, slope, reduction, sub_centers, sharded, sample_rate:
            As for :class:`MarginSoftmaxLoss`.
    """

    _repr_names = "m2", "m3", "deviation", "scale"

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        m2: float | None = None,
        m3: float = 0.0,
        deviation: float = 0.05,
        scale: float = 64.0,
        slope: str = "clamped",
        reduction: str = "mean",
        sub_centers: int = 1,
        sharded: bool = False,
        sample_rate: float = 1.0,
    ) -> None:
        check_number("m3", m3)
        check_number("deviation", deviation, at_least=0)
        super().__init__(
            num_classes,
            embedding_size,
            m2=(0.0 if m3 else 0.5) if m2 is None else m2,
            m3=m3,
            scale=scale,
            slope=slope,
            reduction=reduction,
            sub_centers=sub_centers,
            sharded=sharded,
            sample_rate=sample_rate,
        )
        self.deviation = float(deviation)

    def _sample_margins(self, embeddings: Tensor, labels: Tensor) -> SampleMargins:
        return SampleMargins(self._draw(self.m2, embeddings), self._draw(self.m3, embeddings))

    def _draw(self, mean: float, embeddings: Tensor) -> float | Tensor:
        if not self.training or mean == 0:
            return mean
        noise = torch.randn(embeddings.shape[0], dtype=working_dtype(embeddings), device=embeddings.device)
        return mean + self.deviation * noise


def _norms(head: MarginSoftmaxLoss, embeddings: Tensor, labels: Tensor) -> Tensor:
    """``[B]``. What an ignored row holds, be it NaN, reaches neither these nor their gradient."""
    # On a GPU, the loss that follows asserts the labels' range.
    labels = checked_labels(labels, "embeddings", embeddings, head.num_classes, fused=True)
    rows = embeddings.to(working_dtype(embeddings)).where(labels[:, None] >= 0, 1)
    return torch.linalg.vector_norm(rows, dim=1)
