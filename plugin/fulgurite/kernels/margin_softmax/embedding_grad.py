"""The unit centres weighted by each sample's terms: a product of float16 with bfloat16, which cuBLAS lacks.

A program owns one tile of the result, and goes through every n-th tile of classes. It converts the centres in
registers, so no bfloat16 copy of them is written. That works for the left operand only, hence the transposed
product. Programs that share classes are neighbours, so each operand is read from memory once.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import TILE, ceil_div, multiprocessors

CLASSES = 64
_ROOMY_SHARED_BYTES = 200 * 1024  # of a multiprocessor: Hopper has more, and Ampere less
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit(do_not_specialize=["samples"])
def _pulls(
    terms,
    units,
    partial,
    samples,
    padded_classes,
    depth,
    DEPTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    across = tl.cdiv(depth, DEPTH)
    tiles = across * tl.cdiv(samples, SAMPLES)
    tile, lane, lanes = tl.program_id(0) % tiles, tl.program_id(0) // tiles, tl.num_programs(0) // tiles
    first_row = (tile // across).to(tl.int64) * SAMPLES
    columns, rows = tile % across * DEPTH + tl.arange(0, DEPTH)[:, None], tl.arange(0, SAMPLES)[None, :]
    has_column, has_row = columns < depth, rows < samples - tile // across * SAMPLES
    terms += first_row * padded_classes

    pull = tl.zeros((DEPTH, SAMPLES), tl.float32)
    for turn in range(lane, padded_classes // CLASSES, lanes):
        classes = turn * CLASSES + tl.arange(0, CLASSES)
        centers = tl.load(units + (classes[None, :] * depth + columns), has_column, 0)
        weights = tl.load(terms + (rows * padded_classes + classes[:, None]), has_row, 0)
        pull = _add_product(centers, weights, pull)
    place = (lane.to(tl.int64) * samples + first_row + rows) * depth + columns
    tl.store(partial + place, pull, has_column & has_row)


@triton.jit
def _add_product(centers, weights, pull):
    if _INTERPRETED:  # it gets bfloat16 products wrong
        return tl.dot(centers.to(tl.float32), weights.to(tl.float32), pull)
    else:
        return tl.dot(centers.to(weights.dtype), weights, pull)


@functools.cache
def _pace(device: int) -> tuple[int, int, int, int]:
    """Give the samples a tile, the warps, the stages, and the programs that run at once."""
    shared = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device >= 0 else 0
    if shared >= _ROOMY_SHARED_BYTES:
        return 2 * TILE, 8, 4, multiprocessors(device)
    return TILE, 4, 3, 2 * multiprocessors(device)


def pulls(terms: Tensor, units: Tensor) -> Tensor:
    """Give ``terms @ units`` in float32, for contiguous ``[B, C]`` and ``[C, D]`` padded to whole tiles."""
    samples, (padded_classes, depth) = terms.shape[0], units.shape
    rows, warps, stages, resident = _pace(units.get_device())
    tiles = ceil_div(depth, TILE) * ceil_div(samples, rows)
    lanes = min(max(resident // tiles, 1), padded_classes // CLASSES)
    partial = units.new_empty(lanes, samples, depth, dtype=torch.float32)
    scalars = samples, padded_classes, depth, TILE, rows, CLASSES
    launch(_pulls, lanes * tiles, (terms, units, partial), scalars, num_warps=warps, num_stages=stages)
    return partial.sum(0)
