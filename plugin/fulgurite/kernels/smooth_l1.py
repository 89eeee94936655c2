"""Smooth L1: its value, its gradient, or both from one read.

A program owns a block of elements. It reads input, target and weight once, and writes the block's
sum or each loss and, if asked, the gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiling import ceil_div
from .totals import add_up, buffers

BLOCK = 2048

# How many elements in a row share a weight, beta, and the reduction. After its last, the weight starts again.
Formula = tuple[int, float, str]


@triton.jit(do_not_specialize=["weight_count", "weight_run"])
def _smooth_l1(
    input,
    target,
    weight,
    grad_output,
    losses,
    total,
    gradient,
    count,
    weight_count,
    weight_run,
    beta,
    factor,
    REDUCE: tl.constexpr,
    REPEAT_WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    error = tl.load(input + index, mask, 0).to(tl.float32) - tl.load(target + index, mask, 0).to(tl.float32)
    if weight is not None:
        weights = tl.load(weight + (index // weight_run % weight_count if REPEAT_WEIGHT else index), mask, 0)
        weights = weights.to(tl.float32)
        error = tl.where(weights == 0, 0.0, error)  # 0 times an infinite error would be NaN
        factor *= weights
    near = tl.abs(error) < beta
    slope = error / tl.where(near, beta, 1.0)
    if losses is not None:
        loss = factor * tl.where(near, 0.5 * error * slope, tl.abs(error) - 0.5 * beta)
        if REDUCE:
            add_up(tl.sum(loss, 0), losses, total)
        else:
            tl.store(losses + index, loss, mask)
    if gradient is not None:
        sign = tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, error))  # keeps 0 and NaN
        slope = factor * tl.where(near, slope, sign)
        if grad_output is not None:
            slope *= tl.load(grad_output) if REDUCE else tl.load(grad_output + index, mask, 0)
        tl.store(gradient + index, slope, mask)


def loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    formula: Formula,
    gradient: Tensor | None,
    is_recorded: bool,
) -> Tensor:
    """Give the loss, and fill the input's ``gradient`` if there is one. All tensors are contiguous."""
    programs, scalars = _plan(input.numel(), None if weight is None else weight.numel(), formula)
    if formula[2] == "none":
        losses = input.new_empty(input.shape, dtype=torch.float32)
        launch(_smooth_l1, programs, (input, target, weight, None, losses, None, gradient), scalars)
        return losses
    sums, total = buffers(input, programs, is_recorded)
    launch(_smooth_l1, programs, (input, target, weight, None, sums, total, gradient), scalars)
    return sums.sum() if total is None else total


def backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    formula: Formula,
    grad_output: Tensor,
    gradient: Tensor,
) -> None:
    """Fill the input's ``gradient``. ``grad_output`` is like the loss."""
    programs, scalars = _plan(input.numel(), None if weight is None else weight.numel(), formula)
    launch(_smooth_l1, programs, (input, target, weight, grad_output, None, None, gradient), scalars)


def _plan(count: int, weight_count: int | None, formula: Formula) -> tuple[int, tuple[Any, ...]]:
    """Give the number of programs, and the kernel's arguments from ``count`` on."""
    weight_run, beta, reduction = formula
    weight_count = count if weight_count is None else weight_count
    factor = 1 / count if reduction == "mean" and count else 1.0
    variant = reduction != "none", weight_count != count, BLOCK
    return ceil_div(count, BLOCK), (count, weight_count, weight_run, beta, factor, *variant)
