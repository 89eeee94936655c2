"""The two passes of the fused margin softmax, each a walk over the classes in chunks.

A sample's loss is softplus(log Σ rival terms − target logit), where a term is exp(scale · cosine).
The embeddings' gradient needs the upstream gradient only as a factor a row, so the forward pass
forms it while the chunk is at hand.

With ``reduced`` precision the cosines come from float16 unit rows, whose 11 bits matter once multiplied
by the scale. The terms need range instead, so they and what they multiply are bfloat16. Terms and unit
centres are then kept for the backward pass; in float32, that pass computes them again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..kernels.tiling import round_up
from .backend import launcher

_TILE, _DEPTH_TILE = 128, 64  # every buffer is padded to whole tiles of the kernels
_BYTES_A_CHUNK = 2**28  # of each scratch buffer
_LARGEST_SAFE_SCALE = 64  # exp(±64) and its sums fit float32; above, terms are relative to a peak


class _Classes(NamedTuple):
    """What both passes need of some classes, padded."""

    units: Tensor  # the unit centres, [classes, D]
    inverse_norms: Tensor
    terms: Tensor  # [B, classes] for one chunk; for several, one such block after another

    def part(self, chunk: slice) -> "_Classes":
        samples, classes = self.terms.shape
        start, stop = chunk.start, round_up(chunk.stop, _TILE)
        if stop - start == classes:
            return self
        terms = self.terms.view(-1)[samples * start : samples * stop].view(samples, -1)
        return _Classes(self.units[start:stop], self.inverse_norms[start:stop], terms)


def _blank_classes(embeddings: Tensor, classes: int, reduced: bool) -> _Classes:
    (samples, width), classes = embeddings.shape, round_up(classes, _TILE)
    return _Classes(
        embeddings.new_empty(
            classes, round_up(width, _DEPTH_TILE), dtype=torch.float16 if reduced else torch.float32
        ),
        embeddings.new_empty(classes, dtype=torch.float32),
        embeddings.new_empty(samples, classes, dtype=torch.bfloat16 if reduced else torch.float32),
    )


def _chunks(
    embeddings: Tensor, centers: Tensor, kept: _Classes, reduced: bool
) -> Iterator[tuple[slice, Tensor, _Classes]]:
    """Yield each chunk's classes, their centres, and their part of ``kept`` or else of one scratch buffer."""
    classes = centers.shape[0]
    bytes_a_class = max(*embeddings.shape, _DEPTH_TILE) * (2 if reduced else 4)
    step = max(_BYTES_A_CHUNK // bytes_a_class // _TILE, 1) * _TILE
    scratch = None if kept.terms.numel() else _blank_classes(embeddings, min(step, classes), reduced)
    for start in range(0, classes, step):
        chunk = slice(start, min(start + step, classes))
        part = kept.part(chunk) if scratch is None else scratch.part(slice(0, chunk.stop - start))
        yield chunk, centers if step >= classes else centers[chunk], part


def _unit_embeddings(embeddings: Tensor, like: Tensor) -> Tensor:
    unit = like.new_empty(round_up(embeddings.shape[0], _TILE), like.shape[1])
    kernels.unit_rows.normalize(embeddings, unit)
    return unit


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the operands' own dtype: ``out=`` keeps autocast from turning bfloat16 into float16."""
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def _accumulate(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.float().add_(part)


def _blank_for_backward(
    embeddings: Tensor, centers: Tensor, scale: float, reduced: bool, for_embeddings: bool, for_centers: bool
) -> tuple[Tensor, Tensor, _Classes]:
    """Allocate the slopes, the peaks and what is kept of the classes. Those not needed are empty."""
    samples, width = embeddings.shape
    slope_rows = samples if for_embeddings or for_centers else 0
    return (
        embeddings.new_empty(3, slope_rows, round_up(width, _DEPTH_TILE), dtype=torch.float32),
        embeddings.new_empty(samples if scale > _LARGEST_SAFE_SCALE else 0, dtype=torch.float32),
        _blank_classes(embeddings, centers.shape[0] if reduced and for_centers else 0, reduced),
    )


def _blank_forward(
    embeddings: Tensor, centers: Tensor, labels: Tensor, scale: float, *rest: Any
) -> tuple[Tensor, ...]:
    *_, reduction, reduced, for_embeddings, for_centers = rest
    slopes, peaks, kept = _blank_for_backward(
        embeddings, centers, scale, reduced, for_embeddings, for_centers
    )
    return slopes.new_empty(labels.shape if reduction == "none" else ()), slopes, peaks, *kept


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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Give the loss, the slopes, and then what :func:`center_gradient` takes as ``saved``."""
    slopes, peaks, kept = _blank_for_backward(
        embeddings, centers, scale, reduced, for_embeddings, for_centers
    )
    if not embeddings.shape[0]:
        return slopes.new_zeros(0 if reduction == "none" else ()), slopes, peaks, *kept
    normalize, rivals = kernels.unit_rows.normalize, kernels.rival_classes.rivals
    unit = _unit_embeddings(embeddings, kept.units)
    shift = peaks.fill_(-1) if peaks.numel() else None
    if shift is not None:
        for chunk, rows, part in _chunks(embeddings, centers, kept, reduced):
            normalize(rows, part.units)
            shift.clamp_min_(rivals(unit, part.units, labels, chunk, scale, find_peaks=True))

    totals = pulls = None
    for chunk, rows, part in _chunks(embeddings, centers, kept, reduced):
        copy = torch.empty_like(part.units, dtype=torch.bfloat16) if reduced and for_embeddings else None
        normalize(rows, part.units, copy, part.inverse_norms)
        totals = _accumulate(
            totals, rivals(unit, part.units, labels, chunk, scale, peaks=shift, terms=part.terms)
        )
        if for_embeddings:
            pulls = _accumulate(pulls, _product(part.terms, part.units if copy is None else copy))
        del copy  # so that the next chunk takes its memory
    assert totals is not None
    wanted, margin = slopes if slopes.numel() else None, (m1, m2, m3, unit_slope)
    losses = kernels.target_class.finish(
        embeddings, centers, labels, totals, shift, pulls, wanted, scale, margin, reduction == "mean"
    )
    return losses if reduction == "none" else losses.sum(), slopes, peaks, *kept


@launcher("margin_softmax_backward", lambda embeddings, centers, *_: centers.new_empty(centers.shape))
def center_gradient(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    slopes: Tensor,
    saved: list[Tensor],
    scale: float,
    reduced: bool,
) -> Tensor:
    """Form the centres' gradient from :func:`forward`'s results. It is linear in each sample's slopes."""
    if not embeddings.shape[0]:
        return centers.new_zeros(centers.shape)
    gradient, peaks, kept = centers.new_empty(centers.shape), saved[0], _Classes(*saved[1:])
    _, target_gradients, pushes = slopes.contiguous().unbind()
    if reduced:
        pushes = pushes.bfloat16()
    else:
        unit, shift = _unit_embeddings(embeddings, kept.units), peaks if peaks.numel() else None
    for chunk, rows, (units, inverse_norms, terms) in _chunks(embeddings, centers, kept, reduced):
        if not reduced:
            kernels.unit_rows.normalize(rows, units, None, inverse_norms)
            kernels.rival_classes.rivals(unit, units, labels, chunk, scale, peaks=shift, terms=terms)
        kernels.unit_rows.normalize_backward(units, inverse_norms, _product(terms.T, pushes), gradient[chunk])
    kernels.target_class.add_to_targets(gradient, target_gradients, labels)
    return gradient
