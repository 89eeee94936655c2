"""The one-vs-all hinge: its value, its gradient, or both from one read.

A program owns a tile of rows by classes. It reads the scores once, and writes one sum a row and,
if asked, the gradient.
"""

import triton
import triton.language as tl
from torch import Tensor

from .labels import assert_in_range
from .launch import KEEP_ASSERTS, launch
from .tiling import ceil_div, power_of_two

ELEMENTS_A_TILE, NARROWEST_TILE = 2048, 16


@triton.jit(do_not_specialize=["count", "upstream_stride"])
def _hinge(
    scores,
    labels,
    upstream,
    divisor,
    sums,
    gradient,
    count,
    classes,
    row_stride,
    column_stride,
    upstream_stride,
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
    live = (rows < count)[:, None] & (columns < classes)[None, :]
    x = tl.load(scores + rows[:, None] * row_stride + columns[None, :] * column_stride, live, 0).to(
        tl.float32
    )
    label = tl.load(labels + rows, rows < count, -1)[:, None]
    assert_in_range(label, classes)
    kept = live if BACKGROUND else live & (label >= 0)

    sign = tl.where(columns[None, :] == label, 1.0, -1.0)
    shortfall = margin - sign * x
    shortfall = tl.where(~kept | (shortfall <= 0), 0.0, shortfall)  # in this order, NaN stays
    if divisor is not None:
        coefficient /= tl.maximum(tl.load(divisor), 1).to(tl.float32)
    if sums is not None:
        total = coefficient * tl.sum(shortfall * shortfall if SQUARED else shortfall, 1)
        tl.store(sums + rows * across + tile % across, total, rows < count)
    if gradient is not None:
        slope = -sign * coefficient * (2 * shortfall if SQUARED else tl.where(shortfall > 0, 1.0, shortfall))
        if upstream is not None:
            slope *= tl.load(upstream + rows * upstream_stride, rows < count, 0)[:, None]
        tl.store(gradient + rows[:, None] * classes + columns[None, :], slope, live)


def sums_a_row(classes: int) -> int:
    return ceil_div(classes, ELEMENTS_A_TILE)


def hinge(
    scores: Tensor,
    labels: Tensor,
    settings: tuple[float, float, bool, bool],
    *,
    divisor: Tensor | None,
    sums: Tensor | None = None,
    gradient: Tensor | None = None,
    upstream: Tensor | None = None,
) -> None:
    """Fill ``sums``, ``[B, sums_a_row(C)]``, or the contiguous ``gradient``, or both.

    Args:
        scores: ``[B, C]``.
        labels: ``[B]``.
        settings: The margin, the coefficient, whether to square, and whether negative labels count.
        divisor: A count on the device that divides both results, unless it is 0.
        sums: Receives partial sums of each row's loss.
        gradient: Receives the gradient.
        upstream: Multiplies the gradient: a scalar, or ``[B]``.
    """
    count, classes = scores.shape
    columns = min(max(power_of_two(classes), NARROWEST_TILE), ELEMENTS_A_TILE)
    rows = ELEMENTS_A_TILE // columns
    upstream_stride = upstream.stride(0) if upstream is not None and upstream.dim() else 0
    launch(
        _hinge,
        ceil_div(count, rows) * sums_a_row(classes),
        (scores, labels, upstream, divisor, sums, gradient),
        (count, classes, *scores.stride(), upstream_stride, *settings, rows, columns),
        **KEEP_ASSERTS,
    )
