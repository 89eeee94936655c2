"""The target column of the margin softmax, all in float32.

A program owns one sample, and moves a few rows of D numbers.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..combined_margin import margin_and_slope
from ..labels import assert_in_range, count_kept
from ..launch import KEEP_ASSERTS, launch
from ..tiling import MOST_SCANNED
from .normalize import inverse_norm, row_tile

LABELS_A_SCAN = 512


@triton.jit
def _softplus_and_sigmoid(x):
    """Both keep their relative accuracy when x is far below 0, as it is for a well learned sample."""
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + log1p, tl.where(x > 0, 1.0, small) / (1 + small)


@triton.jit
def _unit_row(row, columns, stride, live):
    x = tl.load(row + columns * stride, live, 0).to(tl.float32)
    inverse = inverse_norm(tl.sum(x * x, 0))
    return x * inverse, inverse


@triton.jit(do_not_specialize=["parts", "classes"])
def _finish(
    embeddings,
    centers,
    labels,
    totals,
    peaks,
    pulls,
    losses,
    slopes,
    scale,
    m1,
    m2,
    m3,
    parts,
    samples_by_width,
    classes,
    width,
    padded_width,
    embedding_row_stride,
    embedding_column_stride,
    center_row_stride,
    center_column_stride,
    UNIT_SLOPE: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SCAN: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH).to(tl.int64)
    label = tl.load(labels + row)
    assert_in_range(label, classes)
    kept = (label >= 0) & (label < classes)
    share = 1.0 / count_kept(labels, tl.num_programs(0), SCAN) if MEAN else 1.0
    live = kept & (columns < width)
    embedding, embedding_inverse = _unit_row(
        embeddings + row * embedding_row_stride, columns, embedding_column_stride, live
    )
    center, center_inverse = _unit_row(
        centers + label * center_row_stride, columns, center_column_stride, live
    )
    cosine = tl.sum(embedding * center, 0)
    target, slope = margin_and_slope(cosine, m1, m2, m3, UNIT_SLOPE)

    total = 0.0
    for start in range(0, parts, SCAN):
        some = start + tl.arange(0, SCAN)
        total += tl.sum(tl.load(totals + some.to(tl.int64) * tl.num_programs(0) + row, some < parts, 0), 0)
    contested = kept & (total != 0)
    total = tl.where(contested, total, 1.0)
    if peaks is not None:
        target -= tl.load(peaks + row)
    loss, miss = _softplus_and_sigmoid(tl.log(total) - scale * target)  # miss is 1 - p(target)
    tl.store(losses + row, tl.where(contested, share * loss, 0.0))

    if slopes is not None:
        force = tl.where(contested, share * scale * miss, 0.0)
        pull = -slope * center
        if pulls is not None:
            pull += tl.load(pulls + row * padded_width + columns, live, 0).to(tl.float32) / total
        embedding_gradient = (pull - embedding * tl.sum(pull * embedding, 0)) * (force * embedding_inverse)
        target_gradient = (center * cosine - embedding) * (force * slope * center_inverse)
        place, stored = slopes + row * padded_width + columns, columns < padded_width
        tl.store(place, embedding_gradient, stored)
        tl.store(place + samples_by_width, target_gradient, stored)
        tl.store(place + samples_by_width + samples_by_width, embedding * (force / total), stored)


@triton.jit
def _next_with_label(labels, label, start, samples, SCAN: tl.constexpr):
    found = samples
    while (start < samples) & (found == samples):
        rows = start + tl.arange(0, SCAN)
        found = tl.min(tl.where(tl.load(labels + rows, rows < samples, -1) == label, rows, samples), 0)
        start += SCAN
    return found


@triton.jit
def speaks_for_label(labels, row, label, samples, classes, SCAN: tl.constexpr):
    """The first sample of a class acts for all of them: no atomics, so the same bits each run."""
    return (label >= 0) & (label < classes) & (_next_with_label(labels, label, row * 0, samples, SCAN) == row)


@triton.jit
def sum_for_label(gradients, labels, row, label, samples, columns, width, padded_width, SCAN: tl.constexpr):
    total = tl.zeros(columns.shape, tl.float32)
    while row < samples:
        total += tl.load(gradients + row.to(tl.int64) * padded_width + columns, columns < width, 0)
        row = _next_with_label(labels, label, row + 1, samples, SCAN)
    return total


@triton.jit(do_not_specialize=["samples", "classes"])
def _add_to_targets(
    output, gradients, labels, samples, classes, width, padded_width, WIDTH: tl.constexpr, SCAN: tl.constexpr
):
    row = tl.program_id(0)
    label = tl.load(labels + row)
    if speaks_for_label(labels, row, label, samples, classes, SCAN):
        columns = tl.arange(0, WIDTH)
        place = output + label * width + columns
        total = sum_for_label(gradients, labels, row, label, samples, columns, width, padded_width, SCAN)
        tl.store(place, tl.load(place, columns < width, 0).to(tl.float32) + total, columns < width)


def finish(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    totals: Tensor,
    peaks: Tensor | None,
    pulls: Tensor | None,
    slopes: Tensor | None,
    scale: float,
    margin: tuple[float, float, float, bool],
    mean: bool,
) -> Tensor:
    """Join the target to its rivals, and give each sample's loss.

    Args:
        embeddings: ``[B, D]``.
        centers: ``[C, D]``.
        labels: ``[B]``.
        totals: Partial sums of each sample's rival terms, ``[parts, B]``.
        peaks: The cosines that those terms are relative to, ``[B]``; none means 0.
        pulls: Sum of the rivals' unit centres, weighted by their terms, ``[B, padded D]``.
        slopes: Receives ``[3, B, padded D]``: each loss's gradient for its embedding, that for its
            target's centre, and the vector that a rival's term multiplies to give that for its unit centre.
        scale: Multiplies the cosines.
        margin: m1, m2, m3 and whether the slope is 1.
        mean: Divide the losses and the slopes by the number of samples kept.
    """
    samples, width = embeddings.shape
    padded_width = width if slopes is None else slopes.shape[2]
    _, tile, warps = row_tile(padded_width)
    losses = totals.new_empty(samples)
    sizes = samples * padded_width, *centers.shape, padded_width, *embeddings.stride(), *centers.stride()
    launch(
        _finish,
        samples,
        (embeddings, centers, labels, totals, peaks, pulls, losses, slopes),
        (totals.shape[0], *sizes, margin[3], mean, tile, LABELS_A_SCAN),
        (scale, *margin[:3]),
        num_warps=warps,
        **KEEP_ASSERTS,
    )
    return losses


def add_to_targets(output: Tensor, gradients: Tensor, labels: Tensor) -> None:
    """Add each row of the padded ``gradients`` to its label's row of the contiguous ``output``."""
    samples, padded_width = gradients.shape
    if samples > MOST_SCANNED:
        for part in zip(gradients.split(MOST_SCANNED), labels.split(MOST_SCANNED), strict=True):
            add_to_targets(output, *part)
        return
    _, tile, warps = row_tile(padded_width)
    scalars = samples, *output.shape, padded_width, tile, LABELS_A_SCAN
    launch(_add_to_targets, samples, (output, gradients, labels), scalars, num_warps=warps)
