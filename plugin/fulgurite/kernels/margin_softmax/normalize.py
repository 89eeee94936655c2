"""L2 normalisation of rows, and its gradient.

A program owns a few whole rows. It reads each input once and writes each output once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div, next_power_of_2

ELEMENTS_PER_PROGRAM = 2048
REFRESH_PROGRAMS = 1024


@triton.jit
def inverse_norm(squares):
    """One over the norm, which is kept above 1e-12 as in ``F.normalize``, and is 1 for a row of zeros."""
    norm = tl.sqrt_rn(squares)
    return tl.div_rn(1.0, tl.where(norm == 0, 1.0, tl.where(norm < 1e-12, 1e-12, norm)))


@triton.jit
def l2_normalize(x):
    return x * inverse_norm(tl.sum(x * x, 1))[:, None]


@triton.jit
def l2_normalize_backward(gradient, x):
    """Turn the gradient for the normalised rows of ``x`` into that for ``x``."""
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
    mask = (rows < padded_count) & (columns < padded_width)
    tl.store(output + rows * padded_width + columns, l2_normalize(x.to(tl.float32)), mask)


@triton.jit(do_not_specialize=["count", "span"])
def _refresh(source, normalized, count, span, width, padded_width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A program owns ``span`` rows. It checks the first few, and rewrites all only if those are stale."""
    start = tl.program_id(0).to(tl.int64) * span
    stop, columns = tl.minimum(start + span, count), tl.arange(0, WIDTH)[None, :]
    rows = start + tl.arange(0, ROWS)[:, None]
    mask = (rows < stop) & (columns < width)
    fresh = l2_normalize(tl.load(source + rows * width + columns, mask, 0).to(tl.float32))
    error = tl.abs(tl.load(normalized + rows * padded_width + columns, mask, 0).to(tl.float32) - fresh)
    if tl.min((error <= 1e-3 * tl.abs(fresh) + 1e-6).to(tl.int32)) == 0:  # twice float16's rounding
        while start < stop:
            rows = start + tl.arange(0, ROWS)[:, None]
            mask = (rows < stop) & (columns < width)
            x = tl.load(source + rows * width + columns, mask, 0).to(tl.float32)
            tl.store(normalized + rows * padded_width + columns, l2_normalize(x), mask)
            start += ROWS


@triton.jit(do_not_specialize=["count"])
def _normalize_backward(
    source,
    normalized_grad,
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
    mask = (rows < count) & (columns < width)
    x = tl.load(source + rows * row_stride + columns * column_stride, mask, 0).to(tl.float32)
    gradient = tl.load(normalized_grad + rows * padded_width + columns, mask, 0).to(tl.float32)
    tl.store(output + rows * width + columns, l2_normalize_backward(gradient, x), mask)


def row_tile(padded_width: int) -> tuple[int, int, int]:
    """Give the rows, the columns and the warps of a program that holds whole rows."""
    width = next_power_of_2(padded_width)
    return max(ELEMENTS_PER_PROGRAM // width, 1), width, min(max(width // 512, 4), 16)


def normalize(source: Tensor, output: Tensor) -> None:
    """Write the normalised rows to the contiguous ``output``, and zeros where that is larger."""
    rows, width, warps = row_tile(output.shape[1])
    scalars = *source.shape, *output.shape, *source.stride(), rows, width
    launch(_normalize, ceil_div(output.shape[0], rows), (source, output), scalars, num_warps=warps)


def refresh(source: Tensor, normalized: Tensor) -> None:
    """Spot-check cached ``normalized`` rows against their contiguous ``source``; rewrite the stale parts."""
    rows, width, warps = row_tile(normalized.shape[1])
    count = source.shape[0]
    span = max(ceil_div(count, REFRESH_PROGRAMS), rows)
    scalars = count, span, source.shape[1], normalized.shape[1], rows, width
    launch(_refresh, ceil_div(count, span), (source, normalized), scalars, num_warps=warps)


def normalize_backward(source: Tensor, normalized_grad: Tensor, output: Tensor) -> None:
    """Turn the padded gradient of the normalised rows into that of ``source``. ``output`` is contiguous."""
    rows, width, warps = row_tile(normalized_grad.shape[1])
    scalars = *output.shape, normalized_grad.shape[1], *source.stride(), rows, width
    tensors = source, normalized_grad, output
    launch(_normalize_backward, ceil_div(output.shape[0], rows), tensors, scalars, num_warps=warps)
