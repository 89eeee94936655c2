"""Cross-entropy over scaled cosines with a margin, from embeddings and class centres."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import margin_softmax as kernels
from ...kernels.tiling import MAX_SCANNED_LABELS
from ..backend import refuse_second_derivative, use_triton, working_dtype
from ..checks import check_choice, check_count, check_device, check_floats, check_number, checked_labels
from ..combined_margin import Margin, checked_margin
from ..early_gradient import take_early_gradient, wants_early_gradient
from ..reduction import REDUCTIONS, reduce_rows
from . import launchers
from .chunk_loop import CenterRows, FusedChunkLoop, empty_exp_logits, needs_row_max
from .low_rank_grad import LowRankGrad, PendingGradients
from .normalize import normalize
from .split import LOG_ZERO, SoftmaxParts, softmax_parts

_MAX_FUSED_DIM = 2**15  # the kernels hold a whole row in registers
# Up to this many numbers in the centres a step waits for Python, most of all on autograd's thread. So their
# gradient is formed in the forward pass, at the risk of one more pass over it to rescale it.
_MAX_EARLY_NUMEL = 2**26


def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = 64.0,
    m1: float = 1.0,
    m2: float | Tensor = 0.0,
    m3: float | Tensor = 0.0,
    slope: str = "clamped",
    reduction: str = "mean",
    sub_centers: int = 1,
) -> Tensor:
    """Compute the ArcFace, CosFace or SphereFace loss from embeddings and class centres.

    It is the cross-entropy of ``scale * combined_margin(cosines)``. On a GPU the logits are never stored.

    Args:
        embeddings: ``[B, D]``, normalised or not.
        centers: One row a class, ``[C, D]``, normalised or not.
        labels: ``[B]``; a negative one ignores its row.
        scale: Multiplies the cosines.
        m1: Multiplies the target's angle; see :func:`combined_margin`.
        m2: Adds to the target's angle: one number, or ``[B]``, which gets a gradient.
        m3: Subtracts from the target's cosine, likewise.
        slope: ``"clamped"`` or ``"unit"``.
        reduction: ``"mean"`` over the rows kept, ``"sum"`` or ``"none"``.
        sub_centers: Each class has so many consecutive rows of ``centers``, of which the nearest counts.

    Returns:
        A float32 scalar, or ``[B]``; float64 for float64 inputs.
    """
    check_head_inputs(embeddings, centers)
    check_number("scale", scale, above=0)
    check_choice("reduction", reduction, REDUCTIONS)
    check_count("sub_centers", sub_centers)
    if centers.shape[0] % sub_centers:
        raise ValueError(
            f"centers has {centers.shape[0]} rows, which is no multiple of sub_centers={sub_centers}."
        )
    margin = checked_margin(m1, m2, m3, slope, embeddings)
    return head_loss(
        embeddings, labels, CenterRows(centers, int(sub_centers)), float(scale), margin, reduction
    )


def head_loss(
    embeddings: Tensor,
    labels: Tensor,
    rows: CenterRows,
    scale: float,
    margin: Margin,
    reduction: str,
    pending: PendingGradients | None = None,
) -> Tensor:
    """Compute the loss on the fastest path that fits. The centres' gradient goes to ``pending``, if given."""
    centers, fused = rows.centers, is_fused(embeddings, rows.centers)
    is_simple = fused and rows.sub_centers == 1 and rows.index is None and not margin.is_per_row
    labels = checked_labels(labels, "embeddings", embeddings, centers.shape[0] // rows.sub_centers, is_simple)
    if not embeddings.shape[0]:
        pending = None
    if not is_simple:
        if fused or pending or rows.index is not None:
            parts = softmax_parts(embeddings, labels, rows, scale, fused, pending)
        else:
            parts = _plain(embeddings, labels, rows, scale)
        return reduce_rows(parts.losses(labels, scale, margin), labels, reduction)

    own_reduction = "none" if labels.shape[0] > MAX_SCANNED_LABELS else reduction
    needs_embedding_grad = torch.is_grad_enabled() and embeddings.requires_grad
    needs_center_grad = torch.is_grad_enabled() and centers.requires_grad
    autocast = torch.is_autocast_enabled("cuda" if embeddings.is_cuda else "cpu")
    settings = _Settings(scale, *margin[:4], own_reduction, autocast, needs_embedding_grad, needs_center_grad)
    if pending:
        loss = _FusedLowRankLoss.apply(embeddings, centers, labels, settings, pending)
    else:
        is_small = needs_center_grad and centers.numel() <= _MAX_EARLY_NUMEL
        early = wants_early_gradient(is_small, centers.dtype, own_reduction)
        loss = _FusedLoss.apply(embeddings, centers, labels, settings, early)
    return loss if own_reduction == reduction else reduce_rows(loss, labels, reduction)


def is_fused(embeddings: Tensor, centers: Tensor) -> bool:
    return use_triton(embeddings, centers) and centers.shape[1] <= _MAX_FUSED_DIM


def check_head_inputs(embeddings: Tensor, centers: Tensor) -> None:
    check_floats("embeddings", embeddings, ("B", "D"))
    check_floats("centers", centers, ("C", "D"))
    check_device("embeddings", embeddings, "centers", centers)
    if 0 in centers.shape:
        raise ValueError(f"centers needs at least one class and one dimension, got {list(centers.shape)}.")
    if embeddings.shape[1] != centers.shape[1]:
        raise ValueError(
            f"embeddings have {embeddings.shape[1]} dimensions, but centers of shape {list(centers.shape)} "
            f"have {centers.shape[1]}. The embedding size must be that of the backbone's output."
        )


def cosines(embeddings: Tensor, centers: Tensor, sub_centers: int = 1) -> Tensor:
    """Give ``[B, C]`` cosines in full precision, under autocast too: each class's nearest sub-centre's."""
    dtype = working_dtype(embeddings, centers)
    with torch.autocast(embeddings.device.type, enabled=False):
        cosine = normalize(embeddings.to(dtype)) @ normalize(centers.to(dtype)).T
    if sub_centers == 1:
        return cosine
    return cosine.unflatten(1, (centers.shape[0] // sub_centers, sub_centers)).max(2).values


def _plain(embeddings: Tensor, labels: Tensor, rows: CenterRows, scale: float) -> SoftmaxParts:
    cosine = cosines(embeddings.where(labels[:, None] >= 0, 1), rows.centers, rows.sub_centers)
    is_target = torch.arange(cosine.shape[1], device=labels.device) == labels[:, None]
    logsumexp = (scale * cosine).masked_fill(is_target, LOG_ZERO).logsumexp(1)
    return SoftmaxParts(logsumexp, cosine.where(is_target, 0).sum(1))


class _Settings(NamedTuple):
    """In the order of :func:`launchers.loss`."""

    scale: float
    m1: float
    m2: float
    m3: float
    unit_slope: bool
    reduction: str
    autocast: bool
    needs_embedding_grad: bool
    needs_center_grad: bool


def _center_gradient(
    inputs: Sequence[Tensor], grads: Tensor, saved: list[Tensor], settings: _Settings
) -> Tensor:
    embeddings, centers, labels = inputs
    how = None, 1, settings.scale, settings.autocast
    return launchers.center_gradient(embeddings, centers, labels, *how, saved, grads[2], labels, grads[1])


class _FusedLoss(torch.autograd.Function):
    """Gives the centres a dense gradient, for any optimizer."""

    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, centers: Tensor, labels: Tensor, settings: _Settings, early: bool
    ) -> Tensor:
        inputs, ctx.settings = (embeddings, centers, labels), settings
        loss, grads, *saved = launchers.loss(embeddings, centers, labels, *settings)
        ctx.gradient = _center_gradient(inputs, grads, saved, settings) if early else None
        ctx.save_for_backward(*inputs, grads, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        *inputs, grads, row_max, exp_logits = ctx.saved_tensors
        grads = grads * (grad_output[:, None] if grad_output.dim() else grad_output)
        gradient = take_early_gradient(ctx, grad_output)
        if ctx.settings.needs_center_grad and gradient is None:
            gradient = _center_gradient(inputs, grads, [row_max, exp_logits], ctx.settings)
        embedding_grad = grads[0, :, : inputs[0].shape[1]] if ctx.settings.needs_embedding_grad else None
        return embedding_grad, gradient, None, None, None


class _FusedLowRankLoss(torch.autograd.Function):
    """Gives the centres no ``.grad``, and leaves a low-rank gradient for their optimizer."""

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        centers: Tensor,
        labels: Tensor,
        settings: _Settings,
        pending: PendingGradients,
    ) -> Tensor:
        scale, m1, m2, m3, unit_slope, reduction, autocast, needs_embedding_grad, _ = settings
        grads, exp_logits = (
            launchers.empty_grads(embeddings, True),
            empty_exp_logits(embeddings, centers.shape[0], autocast),
        )
        row_max = grads.new_empty(labels.shape) if needs_row_max(scale) else None
        # The labels are copied, since the caller may refill them before the step.
        if autocast and (cached := pending.cached_normalized()) is not None:
            batch = kernels.normalize.refresh_with_batch(centers, cached, embeddings, labels)
            loop = FusedChunkLoop(*batch, CenterRows(centers, 1, None, cached), scale, row_max, exp_logits)
        else:
            rows = CenterRows(centers, 1, None, pending.normalized_centers() if autocast else None)
            loop = launchers.fused_loop(
                embeddings, labels.clone(), rows, scale, autocast, row_max, exp_logits
            )
        margin = m1, m2, m3, unit_slope
        loss = launchers.loss_from_loop(loop, embeddings, grads, margin, reduction, needs_embedding_grad)
        loop.exp_logits = None  # saved for backward instead, so that a kept loss does not hold them
        ctx.loop, ctx.pending, ctx.is_padded = loop, pending, grads.shape[2] != centers.shape[1]
        ctx.save_for_backward(centers, grads, exp_logits)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        centers, grads, exp_logits = ctx.saved_tensors
        grads = grads * (grad_output[:, None] if grad_output.dim() else grad_output)
        embedding_grad, target_grads, grad_factor = grads.unbind()
        part = LowRankGrad(ctx.loop.with_exp_logits(exp_logits), grad_factor, ctx.loop.labels, target_grads)
        ctx.pending.add(part, accumulator=ctx.next_functions[1][0])
        if ctx.is_padded:
            embedding_grad = embedding_grad[:, : centers.shape[1]]
        return embedding_grad if ctx.needs_input_grad[0] else None, None, None, None, None
