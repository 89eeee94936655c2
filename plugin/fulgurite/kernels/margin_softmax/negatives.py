"""The softmax terms of every class but a row's target, straight from the cosines' accumulator.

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
from ..tiling import DEPTH_TILE, TILE, ceil_div, multiprocessors

CLASSES_A_BLOCK = 512
WARPS, STAGES, PROGRAMS_A_MULTIPROCESSOR = 4, 3, 2
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["samples", "first_class", "classes"])
def _rivals(
    embeddings,
    centers,
    labels,
    peaks,
    terms,
    results,
    scale,
    samples,
    first_class,
    classes,
    padded_classes,
    depth,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
):
    parts = tl.cdiv(samples, SAMPLES)
    part, lane, lanes = tl.program_id(0) % parts, tl.program_id(0) // parts, tl.num_programs(0) // parts
    first_row, rows = part.to(tl.int64) * SAMPLES, tl.arange(0, SAMPLES)
    live = rows < samples - part * SAMPLES
    label = tl.load(labels + first_row + rows, live, -1)
    target = tl.minimum(tl.maximum(label - first_class, -1), classes).to(tl.int32)
    limit = tl.where(label >= 0, classes, 0)  # an ignored row has no rivals
    if peaks is not None:
        peak = tl.load(peaks + first_row + rows, live, 0)
    left = embeddings + first_row * depth
    result = tl.full((SAMPLES,), -1.0 if terms is None else 0.0, tl.float32)

    tl.assume(depth > 0)
    # Flattened, the next tile's loads are under way while this one's terms are written.
    for tile in tl.range(lane, padded_classes // CLASSES, lanes, flatten=True):
        columns = tile * CLASSES + tl.arange(0, CLASSES)
        cosine = tl.zeros((SAMPLES, CLASSES), tl.float32)
        for at in range(0, depth, DEPTH):
            a = tl.load(left + (rows[:, None] * depth + at + tl.arange(0, DEPTH)[None, :]))
            b = tl.load(centers + (columns[None, :] * depth + at + tl.arange(0, DEPTH)[:, None]))
            cosine = tl.dot(a, b, cosine, input_precision=PRECISION)
        is_rival = (columns[None, :] < limit[:, None]) & (columns[None, :] // GROUP != target[:, None])
        if terms is None:
            result = tl.maximum(result, tl.max(tl.where(is_rival, cosine, -1.0), 1))
        else:
            if peaks is not None:
                cosine -= peak[:, None]
            term = tl.where(is_rival, tl.exp2(cosine * (scale * _LOG2_E)), 0.0)
            result += tl.sum(term, 1)
            places = rows[:, None] * padded_classes + columns[None, :]
            tl.store(terms + first_row * padded_classes + places, term, live[:, None])
    tl.store(results + lane.to(tl.int64) * samples + first_row + rows, result, live)


@triton.jit(do_not_specialize=["classes"])
def _keep_nearest(terms, block_sums, classes, padded_classes, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns a block of one sample's classes. Of each it leaves the first largest term."""
    blocks = tl.cdiv(classes, BLOCK)
    own = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first, live = (
        terms + (tl.program_id(0) // blocks).to(tl.int64) * padded_classes + own * GROUP,
        own < classes,
    )
    best, nearest = tl.load(first, live, 0).to(tl.float32), tl.zeros((BLOCK,), tl.int32)
    for member in tl.static_range(1, GROUP):
        term = tl.load(first + member, live, 0).to(tl.float32)
        wins = (term > best) | (term != term)
        best, nearest = tl.where(wins, term, best), tl.where(wins, member, nearest)
    for member in tl.static_range(GROUP):
        tl.store(first + member, tl.where(nearest == member, best, 0.0), live)
    tl.store(block_sums + tl.program_id(0), tl.sum(best, 0))


def rivals(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    classes: slice,
    scale: float,
    group: int,
    *,
    peaks: Tensor | None = None,
    terms: Tensor | None = None,
) -> Tensor:
    """Sum exp(scale · (cosine − peak)) over each sample's rivals, or find their largest cosine.

    Args:
        embeddings: Unit rows, padded to whole tiles.
        centers: Unit rows, padded to whole tiles.
        labels: ``[B]``.
        classes: Which rows of all centres those are.
        scale: Multiplies the cosines.
        group: Consecutive rows that make a class, of which the nearest counts.
        peaks: Subtracted from each sample's cosines, ``[B]``; none by default.
        terms: Receives the terms, ``[B, padded classes]``, with zeros where there is no rival. Without
            it, the largest cosines are found instead.

    Returns:
        Partial results, float32 ``[parts, B]``, to sum or to take the maximum of.
    """
    samples, (padded_classes, depth) = labels.shape[0], centers.shape
    single, count = centers.dtype == torch.float32, classes.stop - classes.start
    rows, step = (TILE // 2, DEPTH_TILE // 2) if single else (TILE, DEPTH_TILE)
    parts = ceil_div(samples, rows)
    lanes = max(multiprocessors(centers.get_device()) * PROGRAMS_A_MULTIPROCESSOR // parts, 1)
    results = centers.new_empty(lanes, samples, dtype=torch.float32)
    precision = "ieee" if single and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
    launch(
        _rivals,
        lanes * parts,
        (embeddings, centers, labels, peaks, terms, results),
        (samples, classes.start // group, count, padded_classes, depth, group, precision, rows, TILE, step),
        (scale,),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    if terms is None or group == 1:
        return results
    block_sums = results.new_empty(samples, ceil_div(count // group, CLASSES_A_BLOCK))
    scalars = count // group, padded_classes, group, CLASSES_A_BLOCK
    launch(_keep_nearest, block_sums.numel(), (terms, block_sums), scalars)
    return block_sums.sum(1)[None]
