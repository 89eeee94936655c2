"""Read or draw an image's row of the table of draws, and turn its colour terms into coefficients.

A warp holds the row in its lanes, so that each step of shaping it is one instruction for all its columns.
"""

import triton
import triton.language as tl

from .philox import torch_normal
from .sampling import BYTE_REST

COLOR_START = tl.constexpr(6)  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel
_LANES = tl.constexpr(32)


@triton.jit
def shaped(noise, ranges, column):
    """Give standard normal noise its column's range: uniform for the geometry, and normal for the colours."""
    noise = tl.where(column < COLOR_START, tl.erf(noise * 0.7071067811865476), noise)
    return tl.fma(tl.load(ranges + 2 * column + 1), noise, tl.load(ranges + 2 * column))


@triton.jit
def read_draws(table, ranges, seed, offset, sample, channels, first, GROUP: tl.constexpr):
    """Give an image's geometry, and then the terms of ``GROUP`` channels from the ``first``.

    With ``ranges``, the table holds noise that is yet to be shaped. Without a table, that is drawn here.
    """
    column = tl.minimum(tl.arange(0, _LANES), COLOR_START + 4 * GROUP - 1)
    column += tl.where(column < COLOR_START, 0, 4 * first)
    index = sample * (COLOR_START + 4 * channels) + column
    draws = torch_normal(seed, offset, index) if table is None else tl.load(table + index)
    if ranges is not None:
        draws = shaped(draws, ranges, column)
    return draws


@triton.jit
def pick(draws, lane):
    """Give one lane's value to all. A warp sums integers in one instruction, and floats in ten."""
    bits = tl.where(tl.arange(0, _LANES) == lane, draws.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, 0).to(tl.float32, bitcast=True)


@triton.jit
def _coefficients(draws, at, normalization, channel, BYTES: tl.constexpr):
    """Give the factors of the pixel, of 1, of the row and of the column, and the value of a zero."""
    gain, bias = 1.0, 0.0
    if normalization is not None:
        gain, bias = tl.load(normalization + 2 * channel), tl.load(normalization + 2 * channel + 1)
    contrast = gain * (1 + pick(draws, at + 1)) * (BYTE_REST if BYTES else 1.0)
    offset = gain * pick(draws, at) + bias
    return contrast, offset, gain * pick(draws, at + 2), gain * pick(draws, at + 3), bias


@triton.jit
def coefficient_rows(draws, normalization, first, GROUP: tl.constexpr, BYTES: tl.constexpr):
    rows = ()
    for member in tl.static_range(GROUP):
        rows += (_coefficients(draws, COLOR_START + 4 * member, normalization, first + member, BYTES),)  # type: ignore[assignment]
    return rows
