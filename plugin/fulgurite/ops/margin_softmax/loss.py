"""Cross-entropy over scaled cosines with a margin, from embeddings and class centres.

docs/architecture.md explains the words that the head's files share: rivals, terms, pulls, pushes and so on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.tiling import MOST_SCANNED
from ..backend import refuse_second_derivative, use_triton, working_dtype
from ..checks import check_choice, check_count, check_device, check_floats, check_number, checked_labels
from ..combined_margin import Margin, checked_margin
from ..early_gradient import take_early_gradient, wants_early_gradient
from ..reduction import REDUCTIONS, reduce_rows
from . import launchers as passes
from .chunk_loop import Rows, blank_peaks_and_terms
from .low_rank_grad import Factors, Ledger
from .normalize import normalize
from .split import NO_RIVALS, Columns, columns

_WIDEST_FUSED_ROW = 2**15  # the kernels hold a whole row in registers
# Up to this many numbers in the centres a step waits for Python, most of all on autograd's thread. So their
# gradient is formed in the forward pass, at the risk of one more pass over it to rescale it.
_LARGEST_EARLY = 2**26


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
    """Give the cross-entropy of ``scale * combined_margin(cosines)``; on a GPU, without the logits.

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
    return head_loss(embeddings, labels, Rows(centers, int(sub_centers)), float(scale), margin, reduction)


def head_loss(
    embeddings: Tensor,
    labels: Tensor,
    rows: Rows,
    scale: float,
    margin: Margin,
    reduction: str,
    ledger: Ledger | None = None,
) -> Tensor:
    """Take the shortest way to the loss. With a ``ledger``, the centres' gradient goes there as factors."""
    centers, fused = rows.centers, is_fused(embeddings, rows.centers)
    in_one_kernel = fused and rows.group == 1 and rows.index is None and not margin.is_per_row
    labels = checked_labels(labels, "embeddings", embeddings, centers.shape[0] // rows.group, in_one_kernel)
    if not embeddings.shape[0]:
        ledger = None
    if not in_one_kernel:
        if fused or ledger or rows.index is not None:
            halves = columns(embeddings, labels, rows, scale, fused, ledger)
        else:
            halves = _plain(embeddings, labels, rows, scale)
        return reduce_rows(halves.losses(labels, scale, margin), labels, reduction)
    reduced, learning = torch.is_autocast_enabled(embeddings.device.type), torch.is_grad_enabled()
    own = "none" if labels.shape[0] > MOST_SCANNED else reduction
    for_embeddings, for_centers = learning and embeddings.requires_grad, learning and centers.requires_grad
    settings = _Settings(scale, *margin[:4], own, reduced, for_embeddings, for_centers)
    if ledger:
        loss = _FactoredHead.apply(embeddings, centers, labels, settings, ledger)
    else:
        early = wants_early_gradient(for_centers and centers.numel() <= _LARGEST_EARLY, centers.dtype, own)
        loss = _FusedHead.apply(embeddings, centers, labels, settings, early)
    return loss if own == reduction else reduce_rows(loss, labels, reduction)


def is_fused(embeddings: Tensor, centers: Tensor) -> bool:
    return use_triton(embeddings, centers) and centers.shape[1] <= _WIDEST_FUSED_ROW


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


def cosines(embeddings: Tensor, centers: Tensor, group: int = 1) -> Tensor:
    """Give ``[B, C]`` cosines in full precision, under autocast too: the largest of each ``group``."""
    dtype = working_dtype(embeddings, centers)
    with torch.autocast(embeddings.device.type, enabled=False):
        cosine = normalize(embeddings.to(dtype)) @ normalize(centers.to(dtype)).T
    return cosine if group == 1 else cosine.unflatten(1, (centers.shape[0] // group, group)).max(2).values


def _plain(embeddings: Tensor, labels: Tensor, rows: Rows, scale: float) -> Columns:
    cosine = cosines(embeddings.where(labels[:, None] >= 0, 1), rows.centers, rows.group)
    is_target = torch.arange(cosine.shape[1], device=labels.device) == labels[:, None]
    rivals = (scale * cosine).masked_fill(is_target, NO_RIVALS).logsumexp(1)
    return Columns(rivals, cosine.where(is_target, 0).sum(1))


class _Settings(NamedTuple):
    """In the order of :func:`passes.loss`."""

    scale: float
    m1: float
    m2: float
    m3: float
    unit_slope: bool
    reduction: str
    reduced: bool  # precision: the call is under autocast
    for_embeddings: bool  # whether a gradient is wanted for them
    for_centers: bool


def _center_gradient(
    inputs: Sequence[Tensor], slopes: Tensor, kept: list[Tensor], settings: _Settings
) -> Tensor:
    embeddings, centers, labels = inputs
    how = None, 1, settings.scale, settings.reduced
    return passes.center_gradient(embeddings, centers, labels, *how, kept, slopes[2], labels, slopes[1])


class _FusedHead(torch.autograd.Function):
    """Gives the centres a dense gradient, for any optimizer."""

    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, centers: Tensor, labels: Tensor, settings: _Settings, early: bool
    ) -> Tensor:
        inputs, ctx.settings = (embeddings, centers, labels), settings
        loss, slopes, *kept = passes.loss(embeddings, centers, labels, *settings)
        ctx.gradient = _center_gradient(inputs, slopes, kept, settings) if early else None
        ctx.save_for_backward(*inputs, slopes, *kept)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        *inputs, slopes, peaks, terms = ctx.saved_tensors
        slopes = slopes * (upstream[:, None] if upstream.dim() else upstream)
        gradient = take_early_gradient(ctx, upstream)
        if ctx.settings.for_centers and gradient is None:
            gradient = _center_gradient(inputs, slopes, [peaks, terms], ctx.settings)
        return (
            slopes[0, :, : inputs[0].shape[1]] if ctx.settings.for_embeddings else None,
            gradient,
            None,
            None,
            None,
        )


class _FactoredHead(torch.autograd.Function):
    """Gives the centres no gradient, and leaves its factors in the ledger of their optimizer."""

    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, centers: Tensor, labels: Tensor, settings: _Settings, ledger: Ledger
    ) -> Tensor:
        scale, m1, m2, m3, unit_slope, reduction, reduced, for_embeddings, _ = settings
        rows, slopes = (
            Rows(centers, 1, None, ledger.units() if reduced else None),
            passes.blank_slopes(embeddings, True),
        )
        peaks, terms = blank_peaks_and_terms(embeddings, centers.shape[0], scale, reduced)
        # The labels are copied, as the caller may refill them before the step.
        ctx.walk = passes.fused_walk(embeddings, labels.clone(), rows, scale, reduced, peaks, terms)
        loss = passes.finish(
            ctx.walk, embeddings, slopes, (m1, m2, m3, unit_slope), reduction, for_embeddings
        )
        ctx.ledger, ctx.walk.terms = ledger, None  # saved instead, so that a kept loss does not hold them
        ctx.save_for_backward(centers, slopes, terms)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        centers, slopes, terms = ctx.saved_tensors
        gradient, target_gradients, pushes = (
            slopes * (upstream[:, None] if upstream.dim() else upstream)
        ).unbind()
        ctx.ledger.add(
            Factors(ctx.walk.keeping(terms), pushes, ctx.walk.labels, target_gradients),
            ctx.next_functions[1][0],  # the centres' node in the graph
        )
        if gradient.shape[1] != centers.shape[1]:
            gradient = gradient[:, : centers.shape[1]]
        return gradient if ctx.needs_input_grad[0] else None, None, None, None, None
