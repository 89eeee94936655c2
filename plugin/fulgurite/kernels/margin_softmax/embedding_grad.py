"""The negative classes' part of the embeddings' gradient: ``exp_logits @ normalised centres``.

That multiplies bfloat16 with float16, which cuBLAS cannot. A program owns one tile of the result, and goes
through every n-th tile of classes. It converts the centres in registers, so no bfloat16 copy of them is
written. That works for the left operand only, hence the transposed product. Programs that share classes are
neighbours, so each operand is read from memory once.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import LARGE_SHARED_BYTES, TILE, ceil_div, multiprocessors
from .bfloat16 import dot

CLASSES = 64


@triton.jit(do_not_specialize=["samples"])
def _weighted_centers(
    exp_logits,
    centers,
    partial,
    samples,
    padded_classes,
    dim,
    DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    column_tiles = tl.cdiv(dim, DIM)
    tiles = column_tiles * tl.cdiv(samples, SAMPLES)
    tile, split, splits = tl.program_id(0) % tiles, tl.program_id(0) // tiles, tl.num_programs(0) // tiles
    first_row = (tile // column_tiles).to(tl.int64) * SAMPLES
    columns, rows = tile % column_tiles * DIM + tl.arange(0, DIM)[:, None], tl.arange(0, SAMPLES)[None, :]
    has_column, has_row = columns < dim, rows < samples - tile // column_tiles * SAMPLES
    exp_logits += first_row * padded_classes

    accumulator = tl.zeros((DIM, SAMPLES), tl.float32)
    for class_tile in range(split, padded_classes // CLASSES, splits):
        classes = class_tile * CLASSES + tl.arange(0, CLASSES)
        center_tile = tl.load(centers + (classes[None, :] * dim + columns), has_column, 0)
        weights = tl.load(exp_logits + (rows * padded_classes + classes[:, None]), has_row, 0)
        accumulator = dot(center_tile, weights, accumulator)
    offsets = (split.to(tl.int64) * samples + first_row + rows) * dim + columns
    tl.store(partial + offsets, accumulator, has_column & has_row)


def _launch_config(device: int) -> tuple[int, int, int, int]:
    """Give the samples a tile, the warps, the stages, and the programs that run at once."""
    shared = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device >= 0 else 0
    if shared >= LARGE_SHARED_BYTES:
        return 2 * TILE, 8, 4, multiprocessors(device)
    return TILE, 4, 3, 2 * multiprocessors(device)


@functools.lru_cache(256)
def _layout(device: int, samples: int, shape: tuple[int, int]) -> tuple[int, int, tuple[int, ...], int, int]:
    """Give the splits, the programs, the scalars, the warps and the stages."""
    (padded_classes, dim), (rows, warps, stages, resident) = shape, _launch_config(device)
    tiles = ceil_div(dim, TILE) * ceil_div(samples, rows)
    splits = min(max(resident // tiles, 1), padded_classes // CLASSES)
    return splits, splits * tiles, (samples, padded_classes, dim, TILE, rows, CLASSES), warps, stages


def weighted_centers(exp_logits: Tensor, centers: Tensor) -> Tensor:
    """Multiply contiguous ``[B, C]`` and ``[C, D]``, padded to whole tiles, into float32 parts to sum."""
    samples, shape = exp_logits.shape[0], centers.shape
    splits, programs, scalars, warps, stages = _layout(centers.get_device(), samples, shape)
    parts = centers.new_empty(splits, samples, shape[1], dtype=torch.float32)
    launch(
        _weighted_centers, programs, (exp_logits, centers, parts), scalars, num_warps=warps, num_stages=stages
    )
    return parts
