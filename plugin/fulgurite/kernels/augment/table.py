"""Read an image's row of the table of draws, and turn its colour terms into coefficients."""

import triton
import triton.language as tl

from .sampling import BYTE_REST

COLOR_START = tl.constexpr(6)  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel


@triton.jit
def draw(table, ranges, column, UNIFORM: tl.constexpr):
    """Read one draw. With ``ranges``, the table holds standard normal noise that is yet to be shaped."""
    value = tl.load(table + column)
    if ranges is not None:
        if UNIFORM:
            value = tl.erf(value * 0.7071067811865476)
        value = tl.load(ranges + 2 * column) + tl.load(ranges + 2 * column + 1) * value
    return value


@triton.jit
def _coefficients(table, ranges, normalization, channel, BYTES: tl.constexpr):
    """Give the factors of the pixel, of 1, of the row and of the column, and the value of a zero."""
    gain, bias = 1.0, 0.0
    if normalization is not None:
        gain, bias = tl.load(normalization + 2 * channel), tl.load(normalization + 2 * channel + 1)
    at = COLOR_START + 4 * channel
    contrast = gain * (1 + draw(table, ranges, at + 1, False)) * (BYTE_REST if BYTES else 1.0)
    offset = gain * draw(table, ranges, at, False) + bias
    return (
        contrast,
        offset,
        gain * draw(table, ranges, at + 2, False),
        gain * draw(table, ranges, at + 3, False),
        bias,
    )


@triton.jit
def coefficient_rows(table, ranges, normalization, first, GROUP: tl.constexpr, BYTES: tl.constexpr):
    rows = ()
    for member in tl.static_range(GROUP):
        rows += (_coefficients(table, ranges, normalization, first + member, BYTES),)  # type: ignore[assignment]
    return rows
