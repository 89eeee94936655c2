"""SGD on the class centres, straight from the gradient for their unit rows.

A program of ``_descend`` owns a few whole rows. In one pass it undoes the normalisation, applies decay and
momentum, and leaves the new unit rows for the next forward pass: 20 bytes a number, of which 16 are the
centres and their momentum. The step is linear in the gradient, so the few targets add theirs afterwards.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import DEPTH_TILE, MOST_SCANNED, ceil_div, round_up
from .normalize import before_normalizing, inverse_norm, row_tile, unit
from .target import LABELS_A_SCAN, speaks_for_label, sum_for_label


@triton.jit(do_not_specialize=["first", "count"])
def _descend(
    centers,
    velocity,
    units,
    index,
    unit_gradient,
    lr,
    momentum,
    decay,
    first,
    count,
    width,
    padded_width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the gradient's last rows are still in the cache
    rows, columns = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (rows < count) & (columns < width)
    own = first + rows
    if index is not None:
        own = tl.load(index + own, rows < count, 0)
    place = own * width + columns
    x = tl.load(centers + place, live, 0).to(tl.float32)
    if unit_gradient is not None:
        gradient = tl.load(unit_gradient + rows * padded_width + columns, live, 0).to(tl.float32)
    step = decay * x
    if velocity is not None:
        step += momentum * tl.load(velocity + place, live, 0).to(tl.float32)
    if unit_gradient is not None:
        step += before_normalizing(gradient, x)
    if velocity is not None:
        tl.store(velocity + place, step, live)
    x = (x - lr * step).to(centers.dtype.element_ty)
    tl.store(centers + place, x, live)
    if units is not None:
        tl.store(units + own * padded_width + columns, unit(x.to(tl.float32)), live)


@triton.jit(do_not_specialize=["samples", "classes"])
def _descend_targets(
    centers,
    velocity,
    units,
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
    if speaks_for_label(labels, row, label, samples, classes, SCAN):
        columns = tl.arange(0, WIDTH)
        place, live = label * width + columns, columns < width
        step = sum_for_label(gradients, labels, row, label, samples, columns, width, gradient_width, SCAN)
        if velocity is not None:
            tl.store(velocity + place, tl.load(velocity + place, live, 0).to(tl.float32) + step, live)
        x = (tl.load(centers + place, live, 0).to(tl.float32) - lr * step).to(centers.dtype.element_ty)
        tl.store(centers + place, x, live)
        if units is not None:
            wide = x.to(tl.float32)
            tl.store(
                units + label * padded_width + columns, wide * inverse_norm(tl.sum(wide * wide, 0)), live
            )


def descend(
    state: tuple[Tensor, Tensor | None, Tensor | None],
    index: Tensor | None,
    chunk: slice,
    unit_gradient: Tensor | None,
    settings: tuple[float, float, float],
) -> None:
    """Take a step on some of the centres.

    Args:
        state: The contiguous centres, their momentum and their padded unit rows, each changed in place.
        index: The rows that ``chunk`` counts in; None for all.
        chunk: Which of them.
        unit_gradient: For their unit rows, padded; None for zeros.
        settings: Learning rate, momentum and weight decay.
    """
    count, padded_width = chunk.stop - chunk.start, round_up(state[0].shape[1], DEPTH_TILE)
    rows, width, warps = row_tile(padded_width)
    scalars = chunk.start, count, state[0].shape[1], padded_width, rows, width
    launch(
        _descend, ceil_div(count, rows), (*state, index, unit_gradient), scalars, settings, num_warps=warps
    )


def descend_targets(
    state: tuple[Tensor, Tensor | None, Tensor | None], gradients: Tensor, labels: Tensor, lr: float
) -> None:
    """Add to the step just taken each row of the contiguous ``gradients``, at its label's centre."""
    (samples, gradient_width), (centers, _, units) = gradients.shape, state
    if samples > MOST_SCANNED:
        for part in zip(gradients.split(MOST_SCANNED), labels.split(MOST_SCANNED), strict=True):
            descend_targets(state, *part, lr)
        return
    _, width, warps = row_tile(gradient_width)
    padded_width = 0 if units is None else units.shape[1]
    scalars = samples, *centers.shape, gradient_width, padded_width, width, LABELS_A_SCAN
    launch(_descend_targets, samples, (*state, gradients, labels), scalars, (lr,), num_warps=warps)
