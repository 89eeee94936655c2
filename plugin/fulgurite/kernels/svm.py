"""The one-vs-all hinge: its value, its gradient, or both from one read.

A program owns a tile of rows by classes. It reads the scores once, and writes one sum a row and,
if asked, the gradient.
"""

import triton
import triton.language as tl
from torch import Tensor

from .labels import assert_in_range
from .launch import KEEP_ASSERTS, launch
from .tiling import ceil_div, next_power_of_2

ELEMENTS_PER_TILE, MIN_TILE = 2048, 16


@triton.jit(do_not_specialize=["count", "grad_output_stride"])
def _hinge(
    scores,
    labels,
    grad_output,
    divisor,
    sums,
    gradient,
    count,
    classes,
    row_stride,
    column_stride,
    grad_output_stride,
    margin,
    coefficient,
    SQUARED: tl.constexpr,
    BACKGROUND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tile = tl.program_id(0).to(tl.int64)
    across = tl.cdiv(tl.cast(classes, tl.int64), COLUMNS)
    rows = tile // across * ROWS + tl.arange(0, ROWS)
    columns = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    mask = (rows < count)[:, None] & (columns < classes)[None, :]
    x = tl.load(scores + rows[:, None] * row_stride + columns[None, :] * column_stride, mask, 0).to(
        tl.float32
    )
    label = tl.load(labels + rows, rows < count, -1)[:, None]
    assert_in_range(label, classes)
    kept = mask if BACKGROUND else mask & (label >= 0)

    sign = tl.where(columns[None, :] == label, 1.0, -1.0)
    violation = margin - sign * x
    violation = tl.where(~kept | (violation <= 0), 0.0, violation)  # in this order, NaN stays
    if divisor is not None:
        coefficient /= tl.maximum(tl.load(divisor), 1).to(tl.float32)
    if sums is not None:
        total = coefficient * tl.sum(violation * violation if SQUARED else violation, 1)
        tl.store(sums + rows * across + tile % across, total, rows < count)
    if gradient is not None:
        slope = -sign * coefficient * (2 * violation if SQUARED else tl.where(violation > 0, 1.0, violation))
        if grad_output is not None:
            slope *= tl.load(grad_output + rows * grad_output_stride, rows < count, 0)[:, None]
        tl.store(gradient + rows[:, None] * classes + columns[None, :], slope, mask)


def sums_per_row(classes: int) -> int:
    return ceil_div(classes, ELEMENTS_PER_TILE)


def hinge(
    scores: Tensor,
    labels: Tensor,
    settings: tuple[float, float, bool, bool],
    *,
    divisor: Tensor | None,
    sums: Tensor | None = None,
    gradient: Tensor | None = None,
    grad_output: Tensor | None = None,
) -> None:
    """Fill ``sums``, ``[B, sums_per_row(C)]``, or the contiguous ``gradient``, or both.

    Args:
        scores: ``[B, C]``.
        labels: ``[B]``.
        settings: The margin, the coefficient, whether to square, and whether negative labels count.
        divisor: A count on the device that divides both results, unless it is 0.
        sums: Receives partial sums of each row's loss.
        gradient: Receives the gradient.
        grad_output: Multiplies the gradient: a scalar, or ``[B]``.
    """
    count, classes = scores.shape
    columns = min(max(next_power_of_2(classes), MIN_TILE), ELEMENTS_PER_TILE)
    rows = ELEMENTS_PER_TILE // columns
    grad_output_stride = grad_output.stride(0) if grad_output is not None and grad_output.dim() else 0
    launch(
        _hinge,
        ceil_div(count, rows) * sums_per_row(classes),
        (scores, labels, grad_output, divisor, sums, gradient),
        (count, classes, *scores.stride(), grad_output_stride, *settings, rows, columns),
        **KEEP_ASSERTS,
    )
