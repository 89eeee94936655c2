"""Blur small planes in place: a program holds a whole plane, and multiplies it by a matrix on each side."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import next_power_of_2

MIN_TILE, WARPS = 32, 8


@triton.jit
def _cells(matrix, height, width, TILE: tl.constexpr):
    """Give the pointers to a contiguous matrix in the corner of a tile, and which of them are on it."""
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    return matrix + (row * width + column), (row < height) & (column < width)


@triton.jit
def _blur(planes, down, across, height, width, TILE: tl.constexpr):
    plane, mask = _cells(planes + tl.program_id(0).to(tl.int64) * height * width, height, width, TILE)
    right, right_mask = _cells(across, width, width, TILE)
    left, left_mask = _cells(down, height, height, TILE)
    rows = tl.dot(tl.load(plane, mask, 0), tl.load(right, right_mask, 0)).to(planes.dtype.element_ty)
    tl.store(plane, tl.dot(tl.load(left, left_mask, 0), rows), mask)


def blur_in_place(planes: Tensor, down: Tensor, across: Tensor) -> None:
    """Replace each of the contiguous float16 ``[..., H, W]`` planes by ``down @ plane @ across``."""
    *_, height, width = planes.shape
    sizes = height, width, max(MIN_TILE, next_power_of_2(max(height, width)))
    launch(_blur, planes.numel() // (height * width), (planes, down, across), sizes, num_warps=WARPS)
