"""The two passes of the fused margin softmax, each a walk over the classes in chunks.

A sample's loss is softplus(log Σ rival terms − target logit), where a term is exp(scale · cosine).
The embeddings' gradient needs the upstream gradient only as a factor a row, so the forward pass
forms it while the unit centres are at hand, and never keeps those.

With ``reduced`` precision the cosines come from float16 operands, whose 11 bits matter once
multiplied by the scale. The terms need range instead, so they and their partners are bfloat16, and
are kept for the backward pass. In float32 that pass computes them again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..kernels.tiling import round_up
from .backend import launcher

_TILE = 128  # every buffer is padded to whole tiles of the kernels
_DEPTH_TILE = 64
_BYTES_A_CHUNK = 2**27  # of each scratch buffer
_LARGEST_SAFE_SCALE = 64  # exp(±64) and its sums fit float32; above, terms are relative to a peak


def _chunks(samples: int, centers: Tensor, reduced: bool) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's classes and their centres."""
    classes, width = centers.shape
    step = max(_BYTES_A_CHUNK // (max(samples, width) * (2 if reduced else 4)) // _TILE, 1) * _TILE
    for start in range(0, classes, step):
        chunk = slice(start, min(start + step, classes))
        yield chunk, centers[chunk]


def _unit_rows(rows: Tensor, reduced: bool, *, partner: bool = False) -> tuple[Tensor, Tensor]:
    """Normalise and pad: once as an operand of the cosines and, if asked, once as the terms' partner."""
    shape = round_up(rows.shape[0], _TILE), round_up(rows.shape[1], _DEPTH_TILE)
    unit = rows.new_empty(shape, dtype=torch.float16 if reduced else torch.float32)
    copy = rows.new_empty(shape, dtype=torch.bfloat16) if reduced and partner else None
    kernels.unit_rows.normalize(rows, unit, copy)
    return unit, unit if copy is None else copy


def _terms_of(kept: Tensor, samples: int, chunk: slice) -> Tensor:
    padded = round_up(chunk.stop - chunk.start, _TILE)
    return kept.as_strided((samples, padded), (padded, 1), kept.storage_offset() + samples * chunk.start)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the operands' own dtype: ``out=`` keeps autocast from turning bfloat16 into float16."""
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def _accumulate(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.float().add_(part)


def _blank_for_backward(
    embeddings: Tensor, centers: Tensor, scale: float, reduced: bool, for_embeddings: bool, for_centers: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the slopes, the peaks and the terms. Those that are not needed are empty."""
    samples, width = embeddings.shape
    slope_rows = samples if for_embeddings or for_centers else 0
    terms = samples * round_up(centers.shape[0], _TILE) if reduced and for_centers else 0
    return (
        embeddings.new_empty(3, slope_rows, round_up(width, _DEPTH_TILE), dtype=torch.float32),
        embeddings.new_empty(samples if scale > _LARGEST_SAFE_SCALE else 0, dtype=torch.float32),
        embeddings.new_empty(terms, dtype=torch.bfloat16),
    )


def _blank_forward(
    embeddings: Tensor, centers: Tensor, labels: Tensor, scale: float, *rest: Any
) -> tuple[Tensor, ...]:
    *_, reduction, reduced, for_embeddings, for_centers = rest
    loss = embeddings.new_empty(labels.shape if reduction == "none" else (), dtype=torch.float32)
    return loss, *_blank_for_backward(embeddings, centers, scale, reduced, for_embeddings, for_centers)


@launcher("margin_softmax_forward", _blank_forward)
def forward(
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
    """Give the loss, and the slopes, peaks and terms that the wanted gradients need."""
    slopes, peaks, kept = _blank_for_backward(
        embeddings, centers, scale, reduced, for_embeddings, for_centers
    )
    samples, rivals = embeddings.shape[0], kernels.rival_classes.rivals
    if not samples:
        return slopes.new_zeros(0 if reduction == "none" else ()), slopes, peaks, kept
    unit, _ = _unit_rows(embeddings, reduced)
    shift = peaks.fill_(-1) if peaks.numel() else None
    if shift is not None:
        for chunk, rows in _chunks(samples, centers, reduced):
            shift.clamp_min_(
                rivals(unit, _unit_rows(rows, reduced)[0], labels, chunk, scale, find_peaks=True)
            )

    totals = pulls = None
    for chunk, rows in _chunks(samples, centers, reduced):
        operand, partner = _unit_rows(rows, reduced, partner=for_embeddings)
        terms = None
        if kept.numel():
            terms = _terms_of(kept, samples, chunk)
        elif for_embeddings:
            terms = partner.new_empty(samples, partner.shape[0])
        totals = _accumulate(totals, rivals(unit, operand, labels, chunk, scale, peaks=shift, terms=terms))
        if for_embeddings and terms is not None:
            pulls = _accumulate(pulls, _product(terms, partner))
        del operand, partner, terms  # so that the next chunk takes their memory
    assert totals is not None
    wanted, margin = slopes if slopes.numel() else None, (m1, m2, m3, unit_slope)
    losses = kernels.target_class.finish(
        embeddings, centers, labels, totals, shift, pulls, wanted, scale, margin, reduction == "mean"
    )
    return losses if reduction == "none" else losses.sum(), slopes, peaks, kept


@launcher("margin_softmax_backward", lambda embeddings, centers, *_: centers.new_empty(centers.shape))
def center_gradient(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    target_gradients: Tensor,
    pushes: Tensor,
    peaks: Tensor,
    kept: Tensor,
    scale: float,
    reduced: bool,
) -> Tensor:
    """Form the centres' gradient from :func:`forward`'s results, the slopes already times the upstream."""
    samples = embeddings.shape[0]
    if not samples:
        return centers.new_zeros(centers.shape)
    gradient = centers.new_empty(centers.shape)
    if reduced:
        pushes = pushes.bfloat16()
    else:
        unit, shift = _unit_rows(embeddings, reduced)[0], peaks if peaks.numel() else None
    for chunk, rows in _chunks(samples, centers, reduced):
        if reduced:
            terms = _terms_of(kept, samples, chunk)
        else:
            operand, _ = _unit_rows(rows, reduced)
            terms = operand.new_empty(samples, operand.shape[0])
            kernels.rival_classes.rivals(unit, operand, labels, chunk, scale, peaks=shift, terms=terms)
        kernels.unit_rows.normalize_backward(rows, _product(terms.T, pushes), gradient[chunk])
    kernels.target_class.add_to_targets(gradient, target_gradients.contiguous(), labels)
    return gradient
