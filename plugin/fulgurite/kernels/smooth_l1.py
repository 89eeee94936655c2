"""Smooth L1: its value, its gradient, or both from one read.

A program owns a block of elements. It reads input, target and weight once, and writes the block's
sum or each loss and, if asked, the gradient.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiling import ceil_div

BLOCK = 2048


@triton.jit(do_not_specialize=["weight_count", "weight_run"])
def _smooth_l1(
    input,
    target,
    weight,
    grad_output,
    losses,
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
            tl.store(losses + tl.program_id(0), tl.sum(loss, 0))
        else:
            tl.store(losses + index, loss, mask)
    if gradient is not None:
        sign = tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, error))  # keeps 0 and NaN
        slope = factor * tl.where(near, slope, sign)
        if grad_output is not None:
            slope *= tl.load(grad_output) if REDUCE else tl.load(grad_output + index, mask, 0)
        tl.store(gradient + index, slope, mask)


def blocks(count: int) -> int:
    return ceil_div(count, BLOCK)


def smooth_l1(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    weight_run: int,
    beta: float,
    reduction: str,
    *,
    losses: Tensor | None = None,
    gradient: Tensor | None = None,
    grad_output: Tensor | None = None,
) -> None:
    """Fill ``losses``, or ``gradient``, or both. All tensors are contiguous.

    Args:
        input: Any shape.
        target: As many elements.
        weight: Each of its elements applies to ``weight_run`` in a row, and then it starts again.
        weight_run: See ``weight``.
        beta: Where the square gives way to the line.
        reduction: With ``"none"``, ``losses`` and ``grad_output`` are like the input. Otherwise ``losses``
            gets one sum a block, and ``grad_output`` is a scalar.
        losses: Receives the values.
        gradient: Receives the input's gradient.
        grad_output: Multiplies the gradient.
    """
    count = input.numel()
    weight_count = count if weight is None else weight.numel()
    factor = 1 / count if reduction == "mean" and count else 1.0
    launch(
        _smooth_l1,
        blocks(count),
        (input, target, weight, grad_output, losses, gradient),
        (count, weight_count, weight_run, beta, factor, reduction != "none", weight_count != count, BLOCK),
    )
