"""Row normalisation and its derivative.

A program owns a few whole rows. It reads each input once and writes each output once.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiling import ceil_div, power_of_two

ELEMENTS_A_PROGRAM = 2048


@triton.jit
def inverse_norm(squares):
    """One over the norm, which is kept above 1e-12 as in ``F.normalize``."""
    norm = tl.sqrt_rn(squares)
    return tl.div_rn(1.0, tl.where(norm < 1e-12, 1e-12, norm))


@triton.jit
def _tile(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.arange(0, WIDTH).to(tl.int64)[None, :]


@triton.jit(do_not_specialize=["count", "padded_count"])
def _normalize(
    source,
    output,
    copy,
    inverse_norms,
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
    x = x.to(tl.float32)
    inverse = inverse_norm(tl.sum(x * x, 1))[:, None]
    x *= inverse
    place, live = rows * padded_width + columns, (rows < padded_count) & (columns < padded_width)
    tl.store(output + place, x, live)
    if copy is not None:
        tl.store(copy + place, x, live)
    if inverse_norms is not None:
        tl.store(inverse_norms + rows, inverse, rows < padded_count)


@triton.jit(do_not_specialize=["count"])
def _normalize_backward(
    units,
    inverse_norms,
    unit_gradient,
    output,
    count,
    width,
    padded_width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, columns = _tile(ROWS, WIDTH)
    place, live = rows * padded_width + columns, (rows < count) & (columns < padded_width)
    unit = tl.load(units + place, live, 0).to(tl.float32)
    gradient = tl.load(unit_gradient + place, live, 0).to(tl.float32)
    gradient = (gradient - unit * tl.sum(gradient * unit, 1)[:, None]) * tl.load(
        inverse_norms + rows, rows < count, 0
    )
    tl.store(output + rows * width + columns, gradient, live & (columns < width))


def row_tile(padded_width: int) -> tuple[int, int, int]:
    """Give the rows, the columns and the warps of a program that holds whole rows."""
    width = power_of_two(padded_width)
    return max(ELEMENTS_A_PROGRAM // width, 1), width, min(max(width // 512, 4), 16)


def normalize(
    source: Tensor, output: Tensor, copy: Tensor | None = None, inverse_norms: Tensor | None = None
) -> None:
    """Write unit rows to the contiguous ``output`` and ``copy``, and zeros where those are larger."""
    rows, width, warps = row_tile(output.shape[1])
    tensors = source, output, copy, inverse_norms
    scalars = *source.shape, *output.shape, *source.stride(), rows, width
    launch(_normalize, ceil_div(output.shape[0], rows), tensors, scalars, num_warps=warps)


def normalize_backward(units: Tensor, inverse_norms: Tensor, unit_gradient: Tensor, output: Tensor) -> None:
    """Turn the padded gradient of the unit rows into that of their source. All are contiguous."""
    rows, width, warps = row_tile(units.shape[1])
    tensors = units, inverse_norms, unit_gradient, output
    scalars = *output.shape, units.shape[1], rows, width
    launch(_normalize_backward, ceil_div(output.shape[0], rows), tensors, scalars, num_warps=warps)
