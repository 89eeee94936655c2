"""The fused margin softmax's launches, which ``torch.compile`` sees as one op each.

A sample's loss is softplus(log Σ rival terms − target logit). The embeddings' gradient needs the upstream
gradient only as a factor a row, so the forward pass forms it while each chunk is at hand.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels import margin_softmax as kernels
from ...kernels.tiling import DEPTH_TILE, round_up
from ..backend import launcher
from .chunk_loop import FusedWalk, Rows, Walk, blank_peaks_and_terms, padded_units


def fused_walk(
    embeddings: Tensor, labels: Tensor, rows: Rows, scale: float, reduced: bool, peaks: Tensor, terms: Tensor
) -> FusedWalk:
    unit = padded_units(embeddings, torch.float16 if reduced else torch.float32)
    return FusedWalk(unit, labels, rows, scale, peaks, terms)


def blank_slopes(embeddings: Tensor, wanted: bool) -> Tensor:
    """Room for the embeddings' gradient, that of their targets' centres, and the pushes."""
    samples, width = embeddings.shape
    return embeddings.new_empty(3, samples if wanted else 0, round_up(width, DEPTH_TILE), dtype=torch.float32)


def finish(
    walk: Walk,
    embeddings: Tensor,
    slopes: Tensor,
    margin: tuple[float, float, float, bool],
    reduction: str,
    for_embeddings: bool,
) -> Tensor:
    """Walk, join the targets to their rivals, fill in the ``slopes`` unless empty, and give the loss."""
    totals, pulls = walk.sums(for_embeddings)
    inputs = embeddings, walk.rows.centers, walk.labels, totals, walk.peaks, pulls
    wanted = slopes if slopes.numel() else None
    losses = kernels.target.finish(*inputs, wanted, walk.scale, margin, reduction == "mean")
    return losses if reduction == "none" else losses.sum()


def _blank_loss(
    embeddings: Tensor, centers: Tensor, labels: Tensor, scale: float, *rest: Any
) -> tuple[Tensor, ...]:
    *_, reduction, reduced, for_embeddings, for_centers = rest
    slopes = blank_slopes(embeddings, for_embeddings or for_centers)
    kept = blank_peaks_and_terms(embeddings, centers.shape[0], scale, reduced and for_centers)
    return slopes.new_zeros(labels.shape if reduction == "none" else ()), slopes, *kept


@launcher("margin_softmax_forward", _blank_loss)
def loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    scale: float,
    m1: float,
    m2: float,
    m3: float,
    unit_slope: bool,
    reduction: str,
    reduced: bool,
    for_embeddings: bool,
    for_centers: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give the loss, the slopes, the peaks and the kept terms."""
    slopes = blank_slopes(embeddings, for_embeddings or for_centers)
    kept = blank_peaks_and_terms(embeddings, centers.shape[0], scale, reduced and for_centers)
    if not embeddings.shape[0]:
        return slopes.new_zeros(0 if reduction == "none" else ()), slopes, *kept
    walk = fused_walk(embeddings, labels, Rows(centers), scale, reduced, *kept)
    return (
        finish(walk, embeddings, slopes, (m1, m2, m3, unit_slope), reduction, for_embeddings),
        slopes,
        *kept,
    )


def _blank_sums(
    embeddings: Tensor,
    centers: Tensor,
    _: Tensor,
    index: Tensor | None,
    group: int,
    scale: float,
    *rest: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (reduced, for_embeddings, for_centers), (samples, width) = rest, embeddings.shape
    return (
        embeddings.new_zeros(samples, dtype=torch.float32),
        embeddings.new_zeros(samples if for_embeddings else 0, width, dtype=torch.float32),
        *blank_peaks_and_terms(embeddings, Rows(centers, group, index).size, scale, reduced and for_centers),
    )


@launcher("margin_softmax_rivals", _blank_sums)
def rival_sums(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    index: Tensor | None,
    group: int,
    scale: float,
    reduced: bool,
    for_embeddings: bool,
    for_centers: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give :meth:`Walk.sums`, the peaks and the kept terms."""
    results = _blank_sums(
        embeddings, centers, labels, index, group, scale, reduced, for_embeddings, for_centers
    )
    if embeddings.shape[0]:
        walk = fused_walk(embeddings, labels, Rows(centers, group, index), scale, reduced, *results[2:])
        totals, pulls = walk.sums(for_embeddings)
        torch.sum(totals, 0, out=results[0])
        if pulls is not None:
            results[1].copy_(pulls[:, : embeddings.shape[1]])
    return results


@launcher("margin_softmax_backward", lambda embeddings, centers, *_: centers.new_empty(centers.shape))
def center_gradient(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    index: Tensor | None,
    group: int,
    scale: float,
    reduced: bool,
    kept: list[Tensor],
    pushes: Tensor,
    targets: Tensor,
    target_gradients: Tensor,
) -> Tensor:
    """:func:`dense_gradient` from a forward pass's inputs, and the peaks and terms that it ``kept``."""
    if not embeddings.shape[0]:
        return centers.new_zeros(centers.shape)
    walk = fused_walk(embeddings, labels, Rows(centers, group, index), scale, reduced, *kept)
    return dense_gradient(walk, pushes.contiguous(), targets, target_gradients.contiguous())


def dense_gradient(walk: Walk, pushes: Tensor, targets: Tensor, target_gradients: Tensor) -> Tensor:
    """The gradient for all centres: what the rivals leave, plus each target row's own."""
    centers, index = walk.rows.centers, walk.rows.index
    gradient = centers.new_empty(walk.rows.size, centers.shape[1])
    for chunk in walk.chunks():
        walk.write_gradient(chunk, pushes, gradient[chunk])
    walk.add_to_targets(gradient, target_gradients, walk.rows.places(targets))
    return gradient if index is None else centers.new_zeros(centers.shape).index_copy_(0, index, gradient)
