"""A convolution's weights as the two matrices that its kernels multiply with, in 16 or in 8 bits.

One is for the forward pass and has a row for each output channel; the other has one for each input channel. A
program owns one row of either. In 8 bits each row gets a scale of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .fp8 import scale_for

Matrix = tuple[Tensor, Tensor | None]


@triton.jit
def _write_row(weight, matrix, scales, row, row_stride, column_stride, tap_stride, COLUMNS: tl.constexpr):
    tap, column = tl.arange(0, 16)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets = row * row_stride + tap * tap_stride + column * column_stride
    x = tl.load(weight + offsets, tap < 9, 0).to(tl.float32)
    if scales is not None:
        scale = scale_for(tl.abs(x))
        tl.store(scales + row, scale)
        x /= scale
    tl.store(matrix + (row * 9 + tap) * COLUMNS + column, x, tap < 9)


@triton.jit
def _matrices(
    weight,
    forward,
    forward_scales,
    backward,
    backward_scales,
    output_stride,
    input_stride,
    tap_stride,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    row = tl.program_id(0)
    if row < INPUTS:  # the slower ones first
        _write_row(weight, backward, backward_scales, row, input_stride, output_stride, tap_stride, OUTPUTS)
    else:
        _write_row(
            weight, forward, forward_scales, row - INPUTS, output_stride, input_stride, tap_stride, INPUTS
        )


def matrices(weight: Tensor, dtype: torch.dtype) -> tuple[Matrix, Matrix]:
    """Turn ``[K, C, 3, 3]``, both powers of two, into ``[K, 3, 3, C]`` and ``[C, 3, 3, K]``, and scales."""
    (outputs, inputs, _, _), taps = weight.shape, weight.flatten(2)
    forward, backward = (
        (
            weight.new_empty(rows, 3, 3, columns, dtype=dtype),
            weight.new_empty(rows, dtype=torch.float32) if dtype.itemsize == 1 else None,
        )
        for rows, columns in ((outputs, inputs), (inputs, outputs))
    )
    launch(
        _matrices,
        outputs + inputs,
        (taps, *forward, *backward),
        (*taps.stride(), outputs, inputs),
        num_warps=8,
    )
    return forward, backward
