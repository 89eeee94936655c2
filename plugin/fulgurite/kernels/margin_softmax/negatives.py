"""The exponentiated logits of the negative classes, straight from the cosines' accumulator.

A program owns one tile of samples, and goes through every n-th tile of classes. The cosines never reach
memory: it writes their exponentials, and at the end one sum a sample. Programs that share classes are
neighbours, so the centres are read from memory once. Both operands are padded to whole tiles, so the main
loop has no masks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import DIM_TILE, TILE, ceil_div, multiprocessors

CLASSES_PER_BLOCK = 512
WARPS, STAGES, PROGRAMS_PER_SM = 4, 3, 2
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["samples", "first_class", "classes"])
def _exp_logits(
    embeddings,
    centers,
    labels,
    row_max,
    exp_logits,
    results,
    scale,
    samples,
    first_class,
    classes,
    padded_classes,
    dim,
    SUB_CENTERS: tl.constexpr,
    PRECISION: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    DIM: tl.constexpr,
):
    parts = tl.cdiv(samples, SAMPLES)
    part, split, splits = tl.program_id(0) % parts, tl.program_id(0) // parts, tl.num_programs(0) // parts
    first_row, rows = part.to(tl.int64) * SAMPLES, tl.arange(0, SAMPLES)
    mask = rows < samples - part * SAMPLES
    label = tl.load(labels + first_row + rows, mask, -1)
    target = tl.minimum(tl.maximum(label - first_class, -1), classes).to(tl.int32)
    limit = tl.where(label >= 0, classes, 0)  # an ignored row has no negatives
    if row_max is not None:
        shift = tl.load(row_max + first_row + rows, mask, 0)
    first_embedding = embeddings + first_row * dim
    result = tl.full((SAMPLES,), -1.0 if exp_logits is None else 0.0, tl.float32)

    tl.assume(dim > 0)
    # Flattened, the next tile's loads are under way while this one's results are written.
    for tile in tl.range(split, padded_classes // CLASSES, splits, flatten=True):
        columns = tile * CLASSES + tl.arange(0, CLASSES)
        cosine = tl.zeros((SAMPLES, CLASSES), tl.float32)
        for k in range(0, dim, DIM):
            a = tl.load(first_embedding + (rows[:, None] * dim + k + tl.arange(0, DIM)[None, :]))
            b = tl.load(centers + (columns[None, :] * dim + k + tl.arange(0, DIM)[:, None]))
            cosine = tl.dot(a, b, cosine, input_precision=PRECISION)
        is_negative = (columns[None, :] < limit[:, None]) & (
            columns[None, :] // SUB_CENTERS != target[:, None]
        )
        if exp_logits is None:
            result = tl.maximum(result, tl.max(tl.where(is_negative, cosine, -1.0), 1))
        else:
            if row_max is not None:
                cosine -= shift[:, None]
            exp_logit = tl.where(is_negative, tl.exp2(cosine * (scale * _LOG2_E)), 0.0)
            result += tl.sum(exp_logit, 1)
            offsets = rows[:, None] * padded_classes + columns[None, :]
            tl.store(exp_logits + first_row * padded_classes + offsets, exp_logit, mask[:, None])
    tl.store(results + split.to(tl.int64) * samples + first_row + rows, result, mask)


@triton.jit(do_not_specialize=["classes"])
def _max_over_sub_centers(
    exp_logits, block_sums, classes, padded_classes, SUB_CENTERS: tl.constexpr, BLOCK: tl.constexpr
):
    """Zero all but each class's first largest sub-centre. A program owns a block of one sample's classes."""
    blocks = tl.cdiv(classes, BLOCK)
    class_index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first, mask = (
        exp_logits + (tl.program_id(0) // blocks).to(tl.int64) * padded_classes + class_index * SUB_CENTERS,
        class_index < classes,
    )
    best, nearest = tl.load(first, mask, 0).to(tl.float32), tl.zeros((BLOCK,), tl.int32)
    for sub_center in tl.static_range(1, SUB_CENTERS):
        exp_logit = tl.load(first + sub_center, mask, 0).to(tl.float32)
        wins = (exp_logit > best) | (exp_logit != exp_logit)
        best, nearest = tl.where(wins, exp_logit, best), tl.where(wins, sub_center, nearest)
    for sub_center in tl.static_range(SUB_CENTERS):
        tl.store(first + sub_center, tl.where(nearest == sub_center, best, 0.0), mask)
    tl.store(block_sums + tl.program_id(0), tl.sum(best, 0))


def exp_logit_sums(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    classes: slice,
    scale: float,
    sub_centers: int,
    *,
    row_max: Tensor | None = None,
    exp_logits: Tensor | None = None,
) -> Tensor:
    """Sum exp(scale · (cosine − row_max)) over each sample's negative classes, or find their largest cosine.

    Args:
        embeddings: Normalised, and padded to whole tiles.
        centers: Normalised, and padded to whole tiles.
        labels: ``[B]``.
        classes: Which rows of all centres those are.
        scale: Multiplies the cosines.
        sub_centers: Consecutive rows that make a class, of which the nearest counts.
        row_max: Subtracted from each sample's cosines, ``[B]``; none by default.
        exp_logits: Receives the exponentials, ``[B, padded classes]``, with zeros at the target and in the
            padding. Without it, the largest cosines are found instead.

    Returns:
        Partial results, float32 ``[splits, B]``, to sum or to take the maximum of.
    """
    samples, (padded_classes, dim) = labels.shape[0], centers.shape
    is_float32, count = centers.dtype == torch.float32, classes.stop - classes.start
    rows, step = (TILE // 2, DIM_TILE // 2) if is_float32 else (TILE, DIM_TILE)
    parts = ceil_div(samples, rows)
    splits = max(multiprocessors(centers.get_device()) * PROGRAMS_PER_SM // parts, 1)
    results = centers.new_empty(splits, samples, dtype=torch.float32)
    precision = "ieee" if is_float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
    tensors = embeddings, centers, labels, row_max, exp_logits, results
    sizes = samples, classes.start // sub_centers, count, padded_classes, dim
    scalars = *sizes, sub_centers, precision, rows, TILE, step
    launch(_exp_logits, splits * parts, tensors, scalars, (scale,), num_warps=WARPS, num_stages=STAGES)
    if exp_logits is None or sub_centers == 1:
        return results
    block_sums = results.new_empty(samples, ceil_div(count // sub_centers, CLASSES_PER_BLOCK))
    block_scalars = count // sub_centers, padded_classes, sub_centers, CLASSES_PER_BLOCK
    launch(_max_over_sub_centers, block_sums.numel(), (exp_logits, block_sums), block_scalars)
    return block_sums.sum(1)[None]
