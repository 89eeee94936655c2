"""The margin softmax in two halves, for what one kernel cannot finish.

That is a head with shards, sampled classes, sub-centres or a margin for each sample.
The half of size B × C gives each sample's log-sum over its rivals and its target's cosine. What remains is
arithmetic on those two vectors, which autograd differentiates and ranks can exchange.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.tiling import DEPTH_TILE
from ..backend import refuse_second_derivative, working_dtype
from ..combined_margin import Margin, with_margin
from . import launchers as passes
from .chunk_loop import Rows, Walk, blank_peaks_and_terms
from .low_rank_grad import Factors, Ledger
from .normalize import normalize

NO_RIVALS = -1e30  # the log of an empty sum; −∞ would give NaN where two are subtracted


class Columns(NamedTuple):
    """Both ``[B]``: the log of Σ exp(scale · cosine) over the rivals, and the target's cosine, or 0."""

    rivals: Tensor
    target: Tensor

    def losses(self, labels: Tensor, scale: float, margin: Margin) -> Tensor:
        # As a softplus, a well learned sample's tiny loss and gradient do not drown in 1 - p.
        return F.softplus(self.rivals - scale * with_margin(self.target, margin), threshold=40).where(
            labels >= 0, 0
        )


def columns(
    embeddings: Tensor, labels: Tensor, rows: Rows, scale: float, fused: bool, ledger: Ledger | None = None
) -> Columns:
    """A label past the last class is another rank's: all these classes are its rivals.

    With a ``ledger``, the backward pass leaves the centres' gradient there, as factors.
    """
    (centers, group, index, _), learning = rows, torch.is_grad_enabled()
    unit = normalize(embeddings.to(working_dtype(embeddings, centers)).where(labels[:, None] >= 0, 1))
    own = (labels >= 0) & (labels < centers.shape[0] // group)
    targets = (labels[:, None] * group + torch.arange(group, device=labels.device)).where(own[:, None], -1)
    reduced = fused and torch.is_autocast_enabled(unit.device.type)
    wanted = learning and embeddings.requires_grad, learning and centers.requires_grad
    inputs = unit, centers, labels, targets.flatten(), index
    scale = float(scale)  # torch.compile(dynamic=True) fails on a number first read inside a Function
    rivals, target_rows = _Rivals.apply(*inputs, (group, scale, reduced, *wanted), fused, ledger)
    cosines = (normalize(target_rows).view(*targets.shape, unit.shape[1]) * unit[:, None]).sum(2)
    return Columns(rivals, cosines.max(1).values.where(own, 0))


class _Rivals(torch.autograd.Function):
    """Also hands out the targets' centres, so that their gradient comes back as a few rows."""

    @staticmethod
    def forward(
        ctx: Any,
        unit: Tensor,
        centers: Tensor,
        labels: Tensor,
        targets: Tensor,
        index: Tensor | None,
        settings: tuple[int, float, bool, bool, bool],
        fused: bool,
        ledger: Ledger | None,
    ) -> tuple[Tensor, Tensor]:
        group, scale, reduced, for_embeddings, _ = settings
        ctx.settings, ctx.ledger, ctx.walk = settings, ledger, None
        if fused and ledger is None:
            totals, pulls, peaks, terms = passes.rival_sums(unit, centers, labels, index, *settings)
        else:
            rows = Rows(
                centers, group, index, ledger.units() if ledger and reduced and index is None else None
            )
            if fused:
                peaks, terms = blank_peaks_and_terms(unit, rows.size, scale, reduced)
                ctx.walk = passes.fused_walk(unit, labels.clone(), rows, scale, reduced, peaks, terms)
            else:
                peaks, terms = unit.new_empty(unit.shape[0]), unit.new_empty(0)
                ctx.walk = Walk(unit.detach(), labels.clone(), rows, scale, peaks)
            parts, some_pulls = ctx.walk.sums(for_embeddings)
            totals = parts.sum(0)
            # The terms are saved for backward instead, so that a kept loss does not hold them.
            pulls, ctx.walk.terms = (unit if some_pulls is None else some_pulls, None)
        ctx.fused = fused
        ctx.save_for_backward(unit, centers, labels, targets, index, totals, pulls, peaks, terms)
        rivals = totals.log() + scale * peaks if peaks.numel() else totals.log()
        # Compiled by torch 2.11, an output that is just another name for an earlier tensor gets no gradient.
        return rivals.where(totals != 0, NO_RIVALS), centers[targets.clamp_min(0)].to(unit.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, target_gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        unit, centers, labels, targets, index, totals, pulls, peaks, terms = ctx.saved_tensors
        (group, scale, reduced, for_embeddings, for_centers), width = ctx.settings, unit.shape[1]
        force, totals = (
            (scale * upstream).where(totals != 0, 0)[:, None],
            totals.where(totals != 0, 1)[:, None],
        )
        unit_gradient = pulls[:, :width] / totals * force if for_embeddings else None
        gradient, pushes = None, F.pad(unit * (force / totals), (0, -width % DEPTH_TILE if ctx.fused else 0))
        if ctx.ledger:
            ctx.ledger.add(
                Factors(ctx.walk.keeping(terms), pushes, targets, target_gradients.contiguous()),
                ctx.next_functions[1][0],  # the centres' node in the graph
            )
        elif for_centers and ctx.fused:
            inputs = unit, centers, labels, index, group, scale, reduced, [peaks, terms]
            gradient = passes.center_gradient(*inputs, pushes, targets, target_gradients)
        elif for_centers:
            gradient = passes.dense_gradient(ctx.walk, pushes, targets, target_gradients)
        return unit_gradient, gradient, None, None, None, None, None, None
