"""SGD on the class centres, straight from the gradient for their normalised rows.

A program of ``_step_rows`` owns a few whole rows. In one pass it backpropagates through the normalisation,
applies weight decay and momentum, and writes the new normalised rows for the next forward pass: 20 bytes a
number, of which 16 are the centres and their momentum. The step is linear in the gradient, so the few target
classes add theirs afterwards.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import DIM_TILE, MAX_SCANNED_LABELS, ceil_div, round_up
from .normalize import l2_normalize, l2_normalize_backward, row_tile
from .target import LABELS_PER_SCAN, is_first_with_label, sum_for_label


@triton.jit
def as_momentum(update, x, momentum_buffer, centers):
    """What to store of ``update``. For bfloat16 beside other centres ``x``, see ``optim/rounding.py``."""
    if momentum_buffer.dtype.element_ty == tl.bfloat16 and centers.dtype.element_ty != tl.bfloat16:
        bits = update.to(tl.uint32, bitcast=True)
        noise = x.to(tl.uint32, bitcast=True) * 0x2C1B3C6D + bits
        noise = ((noise ^ (noise >> 15)) * 0x297A2D39) >> 16
        bits += tl.where(update == update, noise, 0)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return update


@triton.jit(do_not_specialize=["first", "count"])
def _step_rows(
    centers,
    momentum_buffer,
    normalized,
    index,
    normalized_grad,
    lr,
    momentum,
    weight_decay,
    first,
    count,
    width,
    padded_width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the gradient's last rows are still in the cache
    rows, columns = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    mask = (rows < count) & (columns < width)
    center_rows = first + rows
    if index is not None:
        center_rows = tl.load(index + center_rows, rows < count, 0)
    offsets = center_rows * width + columns
    x = tl.load(centers + offsets, mask, 0).to(tl.float32)
    if normalized_grad is not None:
        gradient = tl.load(normalized_grad + rows * padded_width + columns, mask, 0).to(tl.float32)
    update = weight_decay * x
    if momentum_buffer is not None:
        update += momentum * tl.load(momentum_buffer + offsets, mask, 0).to(tl.float32)
    if normalized_grad is not None:
        update += l2_normalize_backward(gradient, x)
    if momentum_buffer is not None:
        tl.store(momentum_buffer + offsets, as_momentum(update, x, momentum_buffer, centers), mask)
    x = (x - lr * update).to(centers.dtype.element_ty)
    tl.store(centers + offsets, x, mask)
    if normalized is not None:
        tl.store(normalized + center_rows * padded_width + columns, l2_normalize(x.to(tl.float32)), mask)


@triton.jit(do_not_specialize=["samples", "classes"])
def _step_targets(
    centers,
    momentum_buffer,
    normalized,
    gradients,
    labels,
    lr,
    samples,
    classes,
    width,
    gradient_width,
    padded_width,
    WIDTH: tl.constexpr,
    SCAN: tl.constexpr,
):
    row = tl.program_id(0)
    label = tl.load(labels + row)
    if is_first_with_label(labels, row, label, samples, classes, SCAN):
        columns = tl.arange(0, WIDTH)
        offsets, mask = label * width + columns, columns < width
        update = sum_for_label(gradients, labels, row, label, samples, columns, width, gradient_width, SCAN)
        x = tl.load(centers + offsets, mask, 0).to(tl.float32)
        if momentum_buffer is not None:
            total = tl.load(momentum_buffer + offsets, mask, 0).to(tl.float32) + update
            tl.store(momentum_buffer + offsets, as_momentum(total, x, momentum_buffer, centers), mask)
        x = (x - lr * update).to(centers.dtype.element_ty)
        tl.store(centers + offsets, x, mask)
        if normalized is not None:
            tl.store(normalized + label * padded_width + columns, l2_normalize(x.to(tl.float32)), mask)


def step_rows(
    state: tuple[Tensor, Tensor | None, Tensor | None],
    index: Tensor | None,
    chunk: slice,
    normalized_grad: Tensor | None,
    settings: tuple[float, float, float],
) -> None:
    """Take a step on some of the centres.

    Args:
        state: The contiguous centres, their momentum and their padded normalised rows, each changed in place.
        index: The rows that ``chunk`` counts in; None for all.
        chunk: Which of them.
        normalized_grad: The gradient for their normalised rows, padded; None for zeros.
        settings: Learning rate, momentum and weight decay.
    """
    count, padded_width = chunk.stop - chunk.start, round_up(state[0].shape[1], DIM_TILE)
    rows, width, warps = row_tile(padded_width)
    scalars = chunk.start, count, state[0].shape[1], padded_width, rows, width
    launch(
        _step_rows,
        ceil_div(count, rows),
        (*state, index, normalized_grad),
        scalars,
        settings,
        num_warps=warps,
    )


def step_targets(
    state: tuple[Tensor, Tensor | None, Tensor | None], gradients: Tensor, labels: Tensor, lr: float
) -> None:
    """Add to the step just taken each row of the contiguous ``gradients``, at its label's centre."""
    (samples, gradient_width), (centers, _, normalized) = gradients.shape, state
    if samples > MAX_SCANNED_LABELS:
        for part in zip(gradients.split(MAX_SCANNED_LABELS), labels.split(MAX_SCANNED_LABELS), strict=True):
            step_targets(state, *part, lr)
        return
    _, width, warps = row_tile(gradient_width)
    padded_width = 0 if normalized is None else normalized.shape[1]
    scalars = samples, *centers.shape, gradient_width, padded_width, width, LABELS_PER_SCAN
    launch(_step_targets, samples, (*state, gradients, labels), scalars, (lr,), num_warps=warps)
