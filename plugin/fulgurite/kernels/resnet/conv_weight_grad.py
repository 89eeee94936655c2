"""The gradient for a 3×3 convolution's weights, from operands in 8 bits.

It is a product over all images and pixels, for which 8-bit operands must have the images innermost: see
``fp8.Map``. A program owns one line of the window, a tile of output channels against a tile of that line's
3·C inputs, and a share of the pixels. The shares are added up afterwards, in a fixed order.

64 channels would leave the tensor cores waiting for memory, so there a program takes two neighbouring output
pixels against the four input pixels under them. Six of those eight products are wanted.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..tiling import ceil_div, multiprocessors
from .fp8 import IMAGES

_TILES_A_WAVE = 24  # with more, whole shares fill the multiprocessors badly in a single wave
_MAX_STEPS = 160  # of a program: 8-bit products are accumulated in about 14 bits, so long sums drift


class _Tiling(NamedTuple):
    pixels: int
    rows: int
    columns: int
    warps: int
    stages: int
    programs_per_sm: int

    @classmethod
    def of(cls, inputs: int, outputs: int, stride: int) -> "_Tiling":
        if outputs == 64:
            return cls(2, 128, 256, 8, 4, 1) if stride == 1 and inputs == 64 else cls(1, 64, 256, 4, 2, 2)
        return cls(1, 128, 128, 4, 3, 2) if inputs == 128 else cls(1, 128, 256, 8, 4, 1)


@triton.jit(do_not_specialize=["blocks", "height", "width", "source_height", "source_width"])
def _weight_grad(
    source,
    source_scale,
    gradient,
    gradient_scale,
    shares,
    blocks,
    height,
    width,
    source_height,
    source_width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    PIXELS: tl.constexpr,
    ROW_TILES: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
):
    rows: tl.constexpr = gradient.block_shape[1]
    columns: tl.constexpr = source.block_shape[1]
    tiles: tl.constexpr = 3 * ROW_TILES * COLUMN_TILES
    tile, split, splits = tl.program_id(0) % tiles, tl.program_id(0) // tiles, tl.num_programs(0) // tiles
    tap_y, first_row, first_column = tile % 3, tile // 3 % ROW_TILES * rows, tile // 3 // ROW_TILES * columns

    # Output pixels for which the whole tile falls on the padding are skipped.
    top, left = tl.where(tap_y == 0, 1, 0), tl.where(first_column + columns <= INPUTS, 1, 0)
    down = tl.minimum((source_height + STRIDE - tap_y) // STRIDE, height) - top
    across = tl.minimum((source_width + STRIDE - first_column // INPUTS) // STRIDE, width)
    across = tl.cdiv(across, PIXELS) - left
    steps = (blocks * down * across).to(tl.int64)
    start, stop = (split * steps // splits).to(tl.int32), ((split + 1) * steps // splits).to(tl.int32)
    line, x = start // tl.maximum(across, 1), start % tl.maximum(across, 1)
    block, y = line // tl.maximum(down, 1), line % tl.maximum(down, 1)

    total = tl.zeros((rows, columns), tl.float32)
    for _ in range(start, stop):
        source_y, source_x = (y + top) * STRIDE + tap_y - 1, (x + left) * PIXELS * STRIDE - 1
        grads = gradient.load([block * height + y + top, (x + left) * PIXELS * OUTPUTS + first_row, 0])
        values = source.load([block * source_height + source_y, source_x * INPUTS + first_column, 0])
        total = tl.dot(grads.reshape(rows, IMAGES), values.reshape(columns, IMAGES).T, total)
        ends_line = x == across - 1
        ends_block = ends_line & (y == down - 1)
        x, y = tl.where(ends_line, 0, x + 1), tl.where(ends_block, 0, tl.where(ends_line, y + 1, y))
        block = tl.where(ends_block, block + 1, block)

    row = (split * ROW_TILES * rows + first_row + tl.arange(0, rows)[:, None]) * 3 + tap_y
    offsets = row.to(tl.int64) * (COLUMN_TILES * columns) + first_column + tl.arange(0, columns)[None, :]
    tl.store(shares + offsets, total * (tl.load(source_scale) * tl.load(gradient_scale)))


def _lines(transposed: Tensor, rows: int) -> TensorDescriptor:
    """Describe a map line by line, so that what lies left and right of a line reads as zeros."""
    return TensorDescriptor.from_tensor(transposed.flatten(2, 3).flatten(0, 1), [1, rows, IMAGES.value])


def weight_grad(source: tuple[Tensor, Tensor], gradient: tuple[Tensor, Tensor], stride: int) -> Tensor:
    """Give ``[K, C, 3, 3]`` in float32, from the ``transposed`` copy and the scale of two ``fp8.Map``."""
    (blocks, height, width, outputs, _), inputs = gradient[0].shape, source[0].shape[3]
    pixels, rows, columns, warps, stages, programs_per_sm = _Tiling.of(inputs, outputs, stride)
    row_tiles, column_tiles = pixels * outputs // rows, ceil_div((pixels + 2) * inputs, columns)
    tiles, steps = 3 * row_tiles * column_tiles, blocks * height * ceil_div(width, pixels)
    resident = multiprocessors(source[0].get_device()) * programs_per_sm
    waves = max(
        ceil_div(tiles, _TILES_A_WAVE * programs_per_sm), ceil_div(steps * tiles, resident * _MAX_STEPS)
    )
    splits = min(max(waves * resident // tiles, 1), steps)
    shares = source[1].new_empty(splits, pixels * outputs, 3, column_tiles * columns)
    with torch.cuda.device_of(shares):
        _weight_grad[(splits * tiles,)](
            *(_lines(source[0], columns), source[1], _lines(gradient[0], rows), gradient[1], shares),
            *(blocks, height, width, *source[0].shape[1:3], inputs, outputs, stride),
            *(pixels, row_tiles, column_tiles),
            num_warps=warps,
            num_stages=stages,
        )
    total = shares[:, :outputs, :, : 3 * inputs].sum(0)
    if pixels == 2:
        total += shares[:, outputs:, :, inputs:].sum(0)
    return total.unflatten(2, (3, inputs)).permute(0, 3, 1, 2)
