"""Angular margins and the classification head that uses them."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._compat.torch import running_ddp
from ..ops.backend import working_dtype
from ..ops.checks import check_choice, check_number, checked_labels
from ..ops.combined_margin import Margin, checked_margin, combined_margin
from ..ops.margin_softmax.chunk_loop import CenterRows
from ..ops.margin_softmax.loss import check_head_inputs, head_loss, is_fused
from ..ops.margin_softmax.low_rank_grad import PendingGradients
from ..ops.margin_softmax.partial_fc import sample_classes
from ..ops.margin_softmax.sharded import GlobalBatch
from ..ops.margin_softmax.split import softmax_parts
from ..ops.reduction import REDUCTIONS, reduce_rows
from ..ops.shards import Shard, rank_and_world_size
from .centers import ClassCenters


class CombinedMargin(nn.Module):
    """The SphereFace, ArcFace and CosFace margins on cosines, for a head of your own.

    This is :func:`fulgurite.functional.combined_margin` as a module: cos θ becomes cos(m1·θ + m2) − m3.

    Args:
        m1: Multiplies the target's angle (SphereFace).
        m2: Adds to it, in radians (ArcFace).
        m3: Subtracts from its cosine (CosFace).
        slope: The target's derivative: ``"clamped"`` or ``"unit"``.
    """

    def __init__(self, *, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0, slope: str = "clamped") -> None:
        super().__init__()
        self.m1, self.m2, self.m3, *_ = checked_margin(m1, m2, m3, slope)
        self.slope = slope

    def forward(self, cosine: Tensor, labels: Tensor) -> Tensor:
        """Apply the margin to ``[B, C]`` cosines, at the ``[B]`` labels."""
        return combined_margin(cosine, labels, m1=self.m1, m2=self.m2, m3=self.m3, slope=self.slope)

    def extra_repr(self) -> str:
        return f"m1={self.m1}, m2={self.m2}, m3={self.m3}, slope={self.slope!r}"


class SampleMargins(NamedTuple):
    """A batch's m2 and m3, each one number or ``[B]``, and what to add to each row's loss, if anything."""

    m2: float | Tensor
    m3: float | Tensor
    penalty: Tensor | None = None


class MarginSoftmaxLoss(ClassCenters):
    """An ArcFace, CosFace or SphereFace head: the class centres, and the margin softmax loss over them.

    It works with any optimizer, and fastest with :class:`fulgurite.CenterSGD`. The defaults are no margin;
    :meth:`arcface`, :meth:`cosface` and :meth:`sphereface` set the published ones.

    Args:
        num_classes: Over all ranks.
        embedding_size: The size of the backbone's output.
        scale: Multiplies the cosines.
        m1: Multiplies the target's angle (SphereFace).
        m2: Adds to it, in radians (ArcFace).
        m3: Subtracts from its cosine (CosFace).
        slope: The target's derivative; see :func:`fulgurite.functional.combined_margin`.
        reduction: ``"mean"`` over the rows kept, ``"sum"`` or ``"none"``.
        sub_centers: Centres per class, of which the nearest counts.
        sharded: Under ``torch.distributed``, hold only this rank's slice of the centres. All ranks must
            then call ``forward``, ``logits``, ``predict`` and ``state_dict`` together.
        sample_rate: Partial FC: in training, use only this share of the classes, the batch's own among them.

    Attributes:
        centers: ``sub_centers`` rows for each of ``local_classes``, drawn from N(0, 0.01²).

    Example:
        ```python
        head = MarginSoftmaxLoss.arcface(num_classes=1000, embedding_size=512)
        head(torch.randn(8, 512), torch.randint(1000, (8,))).backward()
        ```
    """

    sample_rate = 1.0
    easy_margin = False  # MagFaceLoss sets it
    _repr_names: tuple[str, ...] = "scale", "m1", "m2", "m3"
    _ramp: Tensor | None = None  # a strength below 1, as a tensor so that each value needs no new compilation
    _has_optimizer = False  # a flag that torch.compile can read; set by the optimizers of this package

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
        sub_centers: int = 1,
        sharded: bool = False,
        sample_rate: float = 1.0,
    ) -> None:
        check_choice("reduction", reduction, REDUCTIONS)
        check_number("sample_rate", sample_rate, above=0, at_most=1)
        self.m1, self.m2, self.m3, *_ = checked_margin(m1, m2, m3, slope)
        self.slope, self.reduction, self.sample_rate = slope, reduction, float(sample_rate)
        super().__init__(num_classes, embedding_size, scale=scale, sub_centers=sub_centers, sharded=sharded)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy with centres of its own has no optimizer."""
        super().__setstate__(state)
        self._has_optimizer = PendingGradients.of(self.centers) is not None

    @property
    def strength(self) -> float:
        """From 0, no margin, to 1, all of it. :class:`fulgurite.MarginWarmup` sets it."""
        return 1.0 if self._ramp is None else self._ramp.item()

    @strength.setter
    def strength(self, value: float) -> None:
        check_number("strength", value, at_least=0, at_most=1)
        self._ramp = None if value == 1 else torch.tensor(value, dtype=torch.float64, device="cpu")

    @classmethod
    def arcface(cls, num_classes: int, embedding_size: int, *, m2: float = 0.5, **settings: Any) -> Self:
        """ArcFace: the target's cosine becomes cos(θ + m2)."""
        return cls(num_classes, embedding_size, m2=m2, **settings)

    @classmethod
    def cosface(cls, num_classes: int, embedding_size: int, *, m3: float = 0.4, **settings: Any) -> Self:
        """CosFace: the target's cosine becomes cos θ − m3."""
        return cls(num_classes, embedding_size, m3=m3, **settings)

    @classmethod
    def sphereface(cls, num_classes: int, embedding_size: int, *, m1: float = 1.35, **settings: Any) -> Self:
        """SphereFace: the target's cosine becomes cos(m1·θ)."""
        return cls(num_classes, embedding_size, m1=m1, **settings)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        m2: float | Tensor | None = None,
        m3: float | Tensor | None = None,
    ) -> Tensor:
        """Give the loss of ``[B, embedding_size]`` embeddings; a negative label ignores its row.

        ``m2`` and ``m3``, each one number or ``[B]``, replace the head's own for this call.
        """
        if self.sharded or self._has_optimizer or (self.training and self.sample_rate < 1):
            return self._forward_uncompiled(embeddings, labels, m2, m3)
        rows = CenterRows(self.centers, self.sub_centers)
        margin, penalty = self._margin(embeddings, labels, rows.centers, m2, m3)
        return self._local_loss(embeddings, labels, rows, margin, penalty)

    def _sample_margins(self, embeddings: Tensor, labels: Tensor) -> SampleMargins:
        """What a head with a margin for each sample overrides."""
        return SampleMargins(self.m2, self.m3)

    def _margin(
        self,
        embeddings: Tensor,
        labels: Tensor,
        centers: Tensor,
        m2: float | Tensor | None,
        m3: float | Tensor | None,
    ) -> tuple[Margin, Tensor | None]:
        check_head_inputs(embeddings, centers)
        own = self._sample_margins(embeddings, labels)
        m2, m3 = own.m2 if m2 is None else m2, own.m3 if m3 is None else m3
        margin = checked_margin(self.m1, m2, m3, self.slope, embeddings)
        if self._ramp is not None:
            strength: float | Tensor
            if torch.compiler.is_compiling():
                ones = embeddings.new_ones(embeddings.shape[0], dtype=working_dtype(embeddings))
                strength = ones * self._ramp
            else:
                strength = self.strength
            margin = Margin(
                1 + (margin.m1 - 1) * strength, margin.m2 * strength, margin.m3 * strength, margin.unit_slope
            )
        return Margin(*margin[:4], True) if self.easy_margin else margin, own.penalty

    @torch.compiler.disable  # it draws, talks to other ranks, or leaves a gradient for an optimizer
    def _forward_uncompiled(
        self, embeddings: Tensor, labels: Tensor, m2: float | Tensor | None, m3: float | Tensor | None
    ) -> Tensor:
        shard, centers = self._ensure_shard(), self.centers
        margin, penalty = self._margin(embeddings, labels, centers, m2, m3)
        pending = self._pending_gradients(shard, centers)
        if shard.world_size > 1 or self.sample_rate < 1:
            labels = checked_labels(labels, "embeddings", embeddings, self.num_classes, fused=False)
        if shard.world_size == 1:
            return self._local_loss(embeddings, labels, self._rows(centers, labels), margin, penalty, pending)

        global_batch = GlobalBatch.agree(shard, len(labels))
        batch = global_batch.gather(embeddings.to(working_dtype(embeddings)), 0)
        all_labels = global_batch.gather(labels, -1)
        local_labels, fused = shard.local_labels(all_labels), is_fused(batch, centers)
        part = softmax_parts(
            batch, local_labels, self._rows(centers, local_labels), self.scale, fused, pending
        )
        losses = global_batch.join(part).losses(labels, self.scale, margin)
        if penalty is not None:
            losses = losses + penalty.where(labels >= 0, 0)
        if self.reduction == "none":
            return losses
        return reduce_rows(global_batch.total(losses.sum()), all_labels, self.reduction)

    def _local_loss(
        self,
        embeddings: Tensor,
        labels: Tensor,
        rows: CenterRows,
        margin: Margin,
        penalty: Tensor | None,
        pending: PendingGradients | None = None,
    ) -> Tensor:
        loss = head_loss(embeddings, labels, rows, self.scale, margin, self.reduction, pending)
        if penalty is None:
            return loss
        return loss + reduce_rows(penalty.where(labels >= 0, 0), labels, self.reduction)

    def _rows(self, centers: Tensor, labels: Tensor) -> CenterRows:
        rows = CenterRows(centers, self.sub_centers)
        is_sampled = self.training and self.sample_rate < 1
        return sample_classes(rows, labels, self.sample_rate) if is_sampled else rows

    def _pending_gradients(self, shard: Shard, centers: Tensor) -> PendingGradients | None:
        """Where this call's backward pass leaves the centres' gradient; None for their ``.grad``."""
        needs_grad = torch.is_grad_enabled() and centers.requires_grad
        pending = PendingGradients.of(centers) if needs_grad else None
        if shard.world_size > 1:
            self._check_ddp(forms_gradient=needs_grad and pending is None)
        elif pending and rank_and_world_size()[1] > 1:
            warnings.warn(
                "Every rank holds all the centres, so DDP needs their dense gradient, and gradient_clip_val "
                "will clip it too. Set sharded=True on the head.",
                stacklevel=1,
            )
            return None
        if pending:
            pending.before_forward()
        return pending

    def _check_ddp(self, *, forms_gradient: bool) -> None:
        """Refuse the two ways in which a sharded head would let the ranks drift apart in silence."""
        model, averaged = running_ddp()
        if any(parameter is self.centers for parameter in averaged):
            raise RuntimeError(
                "DDP is averaging this head's sharded centres. Attach the head to its parent before "
                "attaching that parent to the model, or list the centres in the model's "
                "_ddp_params_and_buffers_to_ignore."
            )
        if not forms_gradient:
            return
        cure = "Train the head with CenterSGD or CenterAdamW, and give that the backbone's optimizer."
        trainer: Any = None
        with suppress(RuntimeError):  # a LightningModule that has no Trainer
            trainer = getattr(model, "trainer", None)
        if getattr(trainer, "gradient_clip_val", None) and trainer.gradient_clip_algorithm != "value":
            raise RuntimeError(
                f"gradient_clip_val would clip each rank by a norm with its own centres in it. {cure}"
            )
        warnings.warn(
            f"Other optimizers save one rank's state for sharded centres, so resuming goes wrong. {cure}",
            stacklevel=1,
        )

    def extra_repr(self) -> str:
        names = *self._repr_names, "slope", "sub_centers", "sharded", "sample_rate"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.num_classes}, {self.embedding_size}, {settings}"
