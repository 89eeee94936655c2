"""The margin softmax split in two, for sub-centres, sampled classes, shards and margins for each sample.

The part of size B × C gives each sample's logsumexp over its negatives, and its target's cosine. What remains
is arithmetic on those two vectors, which autograd differentiates and ranks can exchange.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.tiling import DIM_TILE
from ..backend import refuse_second_derivative, working_dtype
from ..combined_margin import Margin, with_margin
from . import launchers
from .chunk_loop import CenterRows, ChunkLoop, empty_row_max_and_exp_logits
from .low_rank_grad import LowRankGrad, PendingGradients
from .normalize import normalize

LOG_ZERO = -1e30  # the log of an empty sum; −∞ would give NaN where two are subtracted


class SoftmaxParts(NamedTuple):
    """Both ``[B]``: the logsumexp of the negatives' logits, and the target's cosine, or 0."""

    logsumexp: Tensor
    target: Tensor

    def losses(self, labels: Tensor, scale: float, margin: Margin) -> Tensor:
        # As a softplus, a well learned sample's tiny loss and gradient do not drown in 1 - p.
        difference = self.logsumexp - scale * with_margin(self.target, margin)
        return F.softplus(difference, threshold=40).where(labels >= 0, 0)


def softmax_parts(
    embeddings: Tensor,
    labels: Tensor,
    rows: CenterRows,
    scale: float,
    fused: bool,
    pending: PendingGradients | None = None,
) -> SoftmaxParts:
    """Compute both parts. A label past the last class is another rank's: all these classes are negatives.

    The centres' gradient goes to ``pending``, if given.
    """
    (centers, sub_centers, index, _), grad_enabled = rows, torch.is_grad_enabled()
    normalized = normalize(embeddings.to(working_dtype(embeddings, centers)).where(labels[:, None] >= 0, 1))
    is_local = (labels >= 0) & (labels < centers.shape[0] // sub_centers)
    targets = labels[:, None] * sub_centers + torch.arange(sub_centers, device=labels.device)
    targets = targets.where(is_local[:, None], -1)
    autocast = fused and torch.is_autocast_enabled(normalized.device.type)
    wanted = grad_enabled and embeddings.requires_grad, grad_enabled and centers.requires_grad
    inputs = normalized, centers, labels, targets.flatten(), index
    scale = float(scale)  # torch.compile(dynamic=True) fails on a number first read inside a Function
    settings = sub_centers, scale, autocast, *wanted
    logsumexp, target_rows = _NegativesLogSumExp.apply(*inputs, settings, fused, pending)
    cosines = (normalize(target_rows).view(*targets.shape, normalized.shape[1]) * normalized[:, None]).sum(2)
    return SoftmaxParts(logsumexp, cosines.max(1).values.where(is_local, 0))


class _NegativesLogSumExp(torch.autograd.Function):
    """The negatives' logsumexp, and the targets' centres, whose gradient thus comes back as a few rows."""

    @staticmethod
    def forward(
        ctx: Any,
        normalized: Tensor,
        centers: Tensor,
        labels: Tensor,
        targets: Tensor,
        index: Tensor | None,
        settings: tuple[int, float, bool, bool, bool],
        fused: bool,
        pending: PendingGradients | None,
    ) -> tuple[Tensor, Tensor]:
        sub_centers, scale, autocast, needs_embedding_grad, _ = settings
        ctx.settings, ctx.pending, ctx.loop = settings, pending, None
        if fused and pending is None:
            exp_sums, weighted, *saved = launchers.negative_sums(
                normalized, centers, labels, index, *settings
            )
        else:
            cached = pending.normalized_centers() if pending and autocast and index is None else None
            rows = CenterRows(centers, sub_centers, index, cached)
            if fused:
                saved = [*empty_row_max_and_exp_logits(normalized, rows.size, scale, autocast)]
                ctx.loop = launchers.fused_loop(normalized, labels.clone(), rows, scale, autocast, *saved)
            else:
                saved = [normalized.new_empty(normalized.shape[0]), normalized.new_empty(0)]
                ctx.loop = ChunkLoop(normalized.detach(), labels.clone(), rows, scale, saved[0])
            partial_sums, if_needed = ctx.loop.sums(needs_embedding_grad)
            exp_sums, weighted = partial_sums.sum(0), normalized if if_needed is None else if_needed.sum(0)
            ctx.loop.exp_logits = None  # saved for backward instead, so that a kept loss does not hold them
        ctx.fused, row_max = fused, saved[0]
        ctx.save_for_backward(normalized, centers, labels, targets, index, exp_sums, weighted, *saved)
        logsumexp = exp_sums.log() + scale * row_max if row_max.numel() else exp_sums.log()
        logsumexp = logsumexp.where(exp_sums != 0, LOG_ZERO)
        # Compiled by torch 2.11, an output that is just another name for an earlier tensor gets no gradient.
        return logsumexp, centers[targets.clamp_min(0)].to(normalized.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, target_grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        normalized, centers, labels, targets, index, exp_sums, weighted, *saved = ctx.saved_tensors
        sub_centers, scale, autocast, needs_embedding_grad, needs_center_grad = ctx.settings
        width = normalized.shape[1]
        cosine_grad = (scale * grad_output).where(exp_sums != 0, 0)[:, None]
        exp_sums = exp_sums.where(exp_sums != 0, 1)[:, None]
        embedding_grad = weighted[:, :width] / exp_sums * cosine_grad if needs_embedding_grad else None
        grad_factor = F.pad(normalized * (cosine_grad / exp_sums), (0, -width % DIM_TILE if ctx.fused else 0))
        center_grad = None
        if ctx.pending:
            loop = ctx.loop.with_exp_logits(saved[1])
            part = LowRankGrad(loop, grad_factor.contiguous(), targets, target_grads.contiguous())
            ctx.pending.add(part, accumulator=ctx.next_functions[1][0])
        elif needs_center_grad and ctx.fused:
            inputs = normalized, centers, labels, index, sub_centers, scale, autocast, saved
            center_grad = launchers.center_gradient(*inputs, grad_factor, targets, target_grads)
        elif needs_center_grad:
            center_grad = launchers.dense_gradient(ctx.loop, grad_factor, targets, target_grads)
        return embedding_grad, center_grad, None, None, None, None, None, None
