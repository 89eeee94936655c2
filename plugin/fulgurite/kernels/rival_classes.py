"""The softmax terms of every class but a row's target, straight from the cosines' accumulator.

A program owns one tile of samples by classes. The cosines never reach memory: it writes their
exponentials, and one sum a sample. Programs that share classes are neighbours, so the centres
are read from memory once. Both operands are padded to whole tiles, so the main loop has no masks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiling import ceil_div

SAMPLES_A_TILE, CLASSES_A_TILE, DEPTH_A_STEP = 128, 128, 64
WARPS, STAGES = 4, 3
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["samples", "first_class", "classes"])
def _rivals(
    embeddings,
    centers,
    labels,
    peaks,
    terms,
    tile_results,
    samples,
    first_class,
    classes,
    padded_classes,
    depth,
    scale,
    FIND_PEAKS: tl.constexpr,
    PRECISION: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
):
    sample_tiles = tl.cdiv(samples, SAMPLES)
    tile = tl.program_id(0) // sample_tiles
    rows = tl.program_id(0) % sample_tiles * SAMPLES + tl.arange(0, SAMPLES)
    columns = tile * CLASSES + tl.arange(0, CLASSES)
    wide_rows = rows.to(tl.int64)[:, None]
    left = embeddings + wide_rows * depth + tl.arange(0, DEPTH)[None, :]
    right = centers + columns[None, :] * depth + tl.arange(0, DEPTH)[:, None]
    cosine = tl.zeros((SAMPLES, CLASSES), tl.float32)
    for at in range(0, depth, DEPTH):
        cosine = tl.dot(tl.load(left + at), tl.load(right + at), cosine, input_precision=PRECISION)

    live = rows < samples
    label = tl.load(labels + rows, live, -1)
    target = tl.minimum(tl.maximum(label - first_class, -1), classes).to(tl.int32)
    limit = tl.where(label >= 0, classes, 0)  # an ignored row has no rivals
    is_rival = (columns[None, :] < limit[:, None]) & (columns[None, :] != target[:, None])
    if FIND_PEAKS:
        result = tl.max(tl.where(is_rival, cosine, -1.0), 1)
    else:
        if peaks is not None:
            cosine -= tl.load(peaks + rows, live, 0)[:, None]
        term = tl.where(is_rival, tl.exp2(cosine * (scale * _LOG2_E)), 0.0)
        tl.store(terms + wide_rows * padded_classes + columns[None, :], term, live[:, None])
        result = tl.sum(term, 1)
    tl.store(tile_results + tile.to(tl.int64) * samples + rows, result, live)


def rivals(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    classes: slice,
    scale: float,
    *,
    find_peaks: bool = False,
    peaks: Tensor | None = None,
    terms: Tensor | None = None,
) -> Tensor:
    """Sum exp(scale · (cosine − peak)) over each sample's rivals, or find their largest cosine.

    Args:
        embeddings: Unit rows, padded to whole tiles.
        centers: Unit rows of ``classes``, padded to whole tiles.
        labels: ``[B]``.
        classes: Which classes ``centers`` holds.
        scale: Multiplies the cosines.
        find_peaks: Take maxima of cosines instead of sums of terms.
        peaks: Subtracted from each sample's cosines, ``[B]``; none by default.
        terms: Receives the terms, ``[B, padded classes]``, with zeros where there is no rival.

    Returns:
        ``[B]``, float32.
    """
    samples, (padded_classes, depth) = labels.shape[0], centers.shape
    single = centers.dtype == torch.float32
    rows, step = (SAMPLES_A_TILE // 2, DEPTH_A_STEP // 2) if single else (SAMPLES_A_TILE, DEPTH_A_STEP)
    tiles = padded_classes // CLASSES_A_TILE
    tile_results = centers.new_empty(tiles, samples, dtype=torch.float32)
    precision = "ieee" if single and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
    sizes = samples, classes.start, classes.stop - classes.start, padded_classes, depth
    launch(
        _rivals,
        tiles * ceil_div(samples, rows),
        (embeddings, centers, labels, peaks, terms, tile_results),
        (*sizes, scale, find_peaks, precision, rows, CLASSES_A_TILE, step),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return tile_results.amax(0) if find_peaks else tile_results.sum(0)
