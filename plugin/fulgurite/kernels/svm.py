"""The one-vs-all hinge: its value, its gradient, or both from one read.

A program owns a tile of rows by classes. It reads the scores once, and writes its sum or each row's and,
if asked, the gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .labels import assert_in_range, count_valid
from .launch import KEEP_ASSERTS, launch
from .tiling import ceil_div, next_power_of_2
from .totals import add_up, buffers

ELEMENTS_PER_TILE, MIN_TILE = 2048, 16
MAX_SCANNED, _SCAN = 2**21, tl.constexpr(512)  # labels that all programs together read, to count them

# The margin, the coefficient, whether to square, whether negative labels count, and the reduction
Formula = tuple[float, float, bool, bool, str]


@triton.jit(do_not_specialize=["count", "grad_output_stride"])
def _hinge(
    scores,
    labels,
    grad_output,
    divisor,
    sums,
    total,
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
    REDUCTION: tl.constexpr,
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
    elif REDUCTION == "mean":
        coefficient /= (count if BACKGROUND else count_valid(labels, count, _SCAN)).to(tl.float32)
    if sums is not None:
        losses = coefficient * tl.sum(violation * violation if SQUARED else violation, 1)
        if REDUCTION == "none":
            tl.store(sums + rows * across + tile % across, losses, rows < count)
        else:
            add_up(tl.sum(losses, 0), sums, total)
    if gradient is not None:
        slope = -sign * coefficient * (2 * violation if SQUARED else tl.where(violation > 0, 1.0, violation))
        if grad_output is not None:
            slope *= tl.load(grad_output + rows * grad_output_stride, rows < count, 0)[:, None]
        tl.store(gradient + rows[:, None] * classes + columns[None, :], slope, mask)


def loss(
    scores: Tensor, labels: Tensor, formula: Formula, gradient: Tensor | None, is_recorded: bool
) -> Tensor:
    """Give the loss of ``[B, C]`` scores, and fill the contiguous ``gradient`` if there is one."""
    count, classes = scores.shape
    if formula[4] == "none":
        sums = scores.new_empty(count, ceil_div(classes, ELEMENTS_PER_TILE), dtype=torch.float32)
        _launch(scores, labels, formula, None, (sums, None, gradient))
        return sums.sum(1)
    sums, total = buffers(scores, _tiling(count, classes)[0], is_recorded)
    _launch(scores, labels, formula, None, (sums, total, gradient))
    return sums.sum() if total is None else total


def backward(scores: Tensor, labels: Tensor, formula: Formula, grad_output: Tensor, gradient: Tensor) -> None:
    """Fill the contiguous ``gradient``. ``grad_output`` is like the loss."""
    _launch(scores, labels, formula, grad_output, (None, None, gradient))


def _tiling(count: int, classes: int) -> tuple[int, int, int]:
    """Give the number of programs, and the rows and columns of a tile."""
    columns = min(max(next_power_of_2(classes), MIN_TILE), ELEMENTS_PER_TILE)
    rows = ELEMENTS_PER_TILE // columns
    return ceil_div(count, rows) * ceil_div(classes, columns), rows, columns


def _launch(
    scores: Tensor,
    labels: Tensor,
    formula: Formula,
    grad_output: Tensor | None,
    results: tuple[Tensor | None, ...],
) -> None:
    (count, classes), (*_, background, reduction) = scores.shape, formula
    programs, rows, columns = _tiling(count, classes)
    divisor = None
    if reduction == "mean" and not background and programs * count > MAX_SCANNED:
        divisor = (labels >= 0).sum()
    grad_output_stride = grad_output.stride(0) if grad_output is not None and grad_output.dim() else 0
    launch(
        _hinge,
        programs,
        (scores, labels, grad_output, divisor, *results),
        (count, classes, *scores.stride(), grad_output_stride, *formula, rows, columns),
        **KEEP_ASSERTS,
    )
