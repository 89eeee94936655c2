"""Row normalisation and its derivative.

A program owns a few whole rows. It reads each input once and writes each output once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div, power_of_two

ELEMENTS_A_PROGRAM = 2048
REFRESHING_PROGRAMS = 1024


@triton.jit
def inverse_norm(squares):
    """One over the norm, which is kept above 1e-12 as in ``F.normalize``, and is 1 for a row of zeros."""
    norm = tl.sqrt_rn(squares)
    return tl.div_rn(1.0, tl.where(norm == 0, 1.0, tl.where(norm < 1e-12, 1e-12, norm)))


@triton.jit
def unit(x):
    return x * inverse_norm(tl.sum(x * x, 1))[:, None]


@triton.jit
def before_normalizing(gradient, x):
    """Turn the gradient for the unit rows of ``x`` into that for ``x``."""
    inverse = inverse_norm(tl.sum(x * x, 1))[:, None]
    x *= inverse
    return (gradient - x * tl.sum(gradient * x, 1)[:, None]) * inverse


@triton.jit
def _tile(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.arange(0, WIDTH).to(tl.int64)[None, :]


@triton.jit(do_not_specialize=["count", "padded_count"])
def _normalize(
    source,
    output,
    count,
    width,
    padded_count,
    padded_width,
    row_stride,
    column_stride,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, columns = _tile(ROWS, WIDTH)
    x = tl.load(source + rows * row_stride + columns * column_stride, (rows < count) & (columns < width), 0)
    live = (rows < padded_count) & (columns < padded_width)
    tl.store(output + rows * padded_width + columns, unit(x.to(tl.float32)), live)


@triton.jit(do_not_specialize=["count", "span"])
def _refresh(source, units, count, span, width, padded_width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A program owns ``span`` rows. It checks the first few, and rewrites all only if those are stale."""
    start = tl.program_id(0).to(tl.int64) * span
    stop, columns = tl.minimum(start + span, count), tl.arange(0, WIDTH)[None, :]
    rows = start + tl.arange(0, ROWS)[:, None]
    live = (rows < stop) & (columns < width)
    fresh = unit(tl.load(source + rows * width + columns, live, 0).to(tl.float32))
    error = tl.abs(tl.load(units + rows * padded_width + columns, live, 0).to(tl.float32) - fresh)
    if tl.min((error <= 1e-3 * tl.abs(fresh) + 1e-6).to(tl.int32)) == 0:  # twice float16's rounding
        while start < stop:
            rows = start + tl.arange(0, ROWS)[:, None]
            live = (rows < stop) & (columns < width)
            x = tl.load(source + rows * width + columns, live, 0).to(tl.float32)
            tl.store(units + rows * padded_width + columns, unit(x), live)
            start += ROWS


@triton.jit(do_not_specialize=["count"])
def _normalize_backward(
    source,
    unit_gradient,
    output,
    count,
    width,
    padded_width,
    row_stride,
    column_stride,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, columns = _tile(ROWS, WIDTH)
    live = (rows < count) & (columns < width)
    x = tl.load(source + rows * row_stride + columns * column_stride, live, 0).to(tl.float32)
    gradient = tl.load(unit_gradient + rows * padded_width + columns, live, 0).to(tl.float32)
    tl.store(output + rows * width + columns, before_normalizing(gradient, x), live)


def row_tile(padded_width: int) -> tuple[int, int, int]:
    """Give the rows, the columns and the warps of a program that holds whole rows."""
    width = power_of_two(padded_width)
    return max(ELEMENTS_A_PROGRAM // width, 1), width, min(max(width // 512, 4), 16)


def normalize(source: Tensor, output: Tensor) -> None:
    """Write unit rows to the contiguous ``output``, and zeros where that is larger."""
    rows, width, warps = row_tile(output.shape[1])
    scalars = *source.shape, *output.shape, *source.stride(), rows, width
    launch(_normalize, ceil_div(output.shape[0], rows), (source, output), scalars, num_warps=warps)


def refresh(source: Tensor, units: Tensor) -> None:
    """Spot-check earlier ``units`` against their contiguous ``source``, and mend the parts that differ."""
    rows, width, warps = row_tile(units.shape[1])
    count = source.shape[0]
    span = max(ceil_div(count, REFRESHING_PROGRAMS), rows)
    scalars = count, span, source.shape[1], units.shape[1], rows, width
    launch(_refresh, ceil_div(count, span), (source, units), scalars, num_warps=warps)


def normalize_backward(source: Tensor, unit_gradient: Tensor, output: Tensor) -> None:
    """Turn the padded gradient of the unit rows into that of their ``source``. ``output`` is contiguous."""
    rows, width, warps = row_tile(unit_gradient.shape[1])
    scalars = *output.shape, unit_gradient.shape[1], *source.stride(), rows, width
    tensors = source, unit_gradient, output
    launch(_normalize_backward, ceil_div(output.shape[0], rows), tensors, scalars, num_warps=warps)
