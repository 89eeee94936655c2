"""The target class's part of the margin softmax, all in float32: the margin, the loss and the gradients.

A program owns one sample, and moves a few rows of D numbers.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..combined_margin import margin_and_slope
from ..labels import assert_in_range, count_valid
from ..launch import KEEP_ASSERTS, launch
from ..tiling import MAX_SCANNED_LABELS
from .normalize import inverse_norm, row_tile

LABELS_PER_SCAN = 512


@triton.jit
def _softplus_and_sigmoid(x):
    """Both keep their relative accuracy when x is far below 0, as it is for a well learned sample."""
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + log1p, tl.where(x > 0, 1.0, small) / (1 + small)


@triton.jit
def _load_normalized(row, columns, stride, mask):
    x = tl.load(row + columns * stride, mask, 0).to(tl.float32)
    inverse = inverse_norm(tl.sum(x * x, 0))
    return x * inverse, inverse


@triton.jit
def _sum_parts(first, parts, stride, columns, mask, PARTS: tl.constexpr):
    total = tl.zeros((PARTS, columns.shape[0]), tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS).to(tl.int64)[:, None]
        total += tl.load(first + part * stride + columns[None, :], (part < parts) & mask[None, :], 0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["splits", "parts", "classes"])
def _loss_and_grads(
    embeddings,
    centers,
    labels,
    exp_sums,
    row_max,
    weighted_centers,
    losses,
    grads,
    scale,
    m1,
    m2,
    m3,
    splits,
    parts,
    grads_stride,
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
    PARTS: tl.constexpr,
    SCAN: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH).to(tl.int64)
    label = tl.load(labels + row)
    assert_in_range(label, classes)
    valid = (label >= 0) & (label < classes)
    weight = 1.0 / count_valid(labels, tl.num_programs(0), SCAN) if MEAN else 1.0
    mask = valid & (columns < width)
    embedding, embedding_inverse = _load_normalized(
        embeddings + row * embedding_row_stride, columns, embedding_column_stride, mask
    )
    center, center_inverse = _load_normalized(
        centers + label * center_row_stride, columns, center_column_stride, mask
    )
    cosine = tl.sum(embedding * center, 0)
    target, slope = margin_and_slope(cosine, m1, m2, m3, UNIT_SLOPE)

    total = 0.0
    for start in range(0, splits, SCAN):
        split = start + tl.arange(0, SCAN)
        total += tl.sum(
            tl.load(exp_sums + split.to(tl.int64) * tl.num_programs(0) + row, split < splits, 0), 0
        )
    has_negatives = valid & (total != 0)
    total = tl.where(has_negatives, total, 1.0)
    if row_max is not None:
        target -= tl.load(row_max + row)
    loss, p_negative = _softplus_and_sigmoid(tl.log(total) - scale * target)
    tl.store(losses + row, tl.where(has_negatives, weight * loss, 0.0))

    if grads is not None:
        cosine_grad = tl.where(has_negatives, weight * scale * p_negative, 0.0)
        direction = -slope * center
        if weighted_centers is not None:
            first = weighted_centers + row * padded_width
            direction += _sum_parts(first, parts, grads_stride, columns, mask, PARTS) / total
        embedding_grad = (direction - embedding * tl.sum(direction * embedding, 0)) * (
            cosine_grad * embedding_inverse
        )
        target_grad = (center * cosine - embedding) * (cosine_grad * slope * center_inverse)
        pointers, stored = grads + row * padded_width + columns, columns < padded_width
        tl.store(pointers, embedding_grad, stored)
        tl.store(pointers + grads_stride, target_grad, stored)
        tl.store(pointers + grads_stride + grads_stride, embedding * (cosine_grad / total), stored)


@triton.jit
def _next_with_label(labels, label, start, samples, SCAN: tl.constexpr):
    found = samples
    while (start < samples) & (found == samples):
        rows = start + tl.arange(0, SCAN)
        found = tl.min(tl.where(tl.load(labels + rows, rows < samples, -1) == label, rows, samples), 0)
        start += SCAN
    return found


@triton.jit
def is_first_with_label(labels, row, label, samples, classes, SCAN: tl.constexpr):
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
    if is_first_with_label(labels, row, label, samples, classes, SCAN):
        columns = tl.arange(0, WIDTH)
        pointers = output + label * width + columns
        total = sum_for_label(gradients, labels, row, label, samples, columns, width, padded_width, SCAN)
        tl.store(pointers, tl.load(pointers, columns < width, 0).to(tl.float32) + total, columns < width)


def loss_and_grads(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    exp_sums: Tensor,
    row_max: Tensor | None,
    weighted_centers: Tensor | None,
    grads: Tensor | None,
    scale: float,
    margin: tuple[float, float, float, bool],
    mean: bool,
) -> Tensor:
    """Apply the margin to each sample's target, and give its loss against the negative classes.

    Args:
        embeddings: ``[B, D]``.
        centers: ``[C, D]``.
        labels: ``[B]``.
        exp_sums: Partial sums of each sample's ``exp_logits``, ``[splits, B]``.
        row_max: The cosines that those are relative to, ``[B]``; None means 0.
        weighted_centers: Parts of ``exp_logits @ normalised centres``, float32 ``[n, B, padded D]``.
        grads: Receives ``[3, B, padded D]``: each loss's gradient for its embedding, that for its target's
            centre, and the ``grad_factor`` of the other centres' gradient.
        scale: Multiplies the cosines.
        margin: m1, m2, m3 and whether the slope is 1.
        mean: Divide the losses and the gradients by the number of labels that are not negative.
    """
    samples, width = embeddings.shape
    padded_width = width if grads is None else grads.shape[2]
    rows, tile, warps = row_tile(padded_width)
    parts = 0 if weighted_centers is None else weighted_centers.shape[0]
    losses = exp_sums.new_empty(samples)
    sizes = samples * padded_width, *centers.shape, padded_width, *embeddings.stride(), *centers.stride()
    launch(
        _loss_and_grads,
        samples,
        (embeddings, centers, labels, exp_sums, row_max, weighted_centers, losses, grads),
        (exp_sums.shape[0], parts, *sizes, margin[3], mean, tile, rows, LABELS_PER_SCAN),
        (scale, *margin[:3]),
        num_warps=warps,
        **KEEP_ASSERTS,
    )
    return losses


def add_to_targets(output: Tensor, gradients: Tensor, labels: Tensor) -> None:
    """Add each row of the padded ``gradients`` to its label's row of the contiguous ``output``."""
    samples, padded_width = gradients.shape
    if samples > MAX_SCANNED_LABELS:
        for part in zip(gradients.split(MAX_SCANNED_LABELS), labels.split(MAX_SCANNED_LABELS), strict=True):
            add_to_targets(output, *part)
        return
    _, tile, warps = row_tile(padded_width)
    scalars = samples, *output.shape, padded_width, tile, LABELS_PER_SCAN
    launch(_add_to_targets, samples, (output, gradients, labels), scalars, num_warps=warps)
