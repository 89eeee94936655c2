"""BatchNorm's backward pass, with the PReLU after it.

A norm needs two passes: one sums the gradient against its input, and one sends the gradient back with those
sums' corrections. ``_flow`` does the second for an *outer* norm, the first for the *inner* norm before it, or
both while the gradient between them is in registers. A PReLU's input is computed again, never stored.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .batch_norm_tiles import (
    CHANNELS,
    INVERSE_DEVIATION,
    MEAN,
    SCALE,
    SHIFT,
    SUMMED_CHANNELS,
    Pace,
    corner_rows,
    leave_sum,
    own_share,
    per_channel,
    places,
    tile_rows,
    total,
)

# For sum_up, send_back and send_back_and_sum_up below.
SUM, SEND, BOTH = Pace(64, 3, 4, 2), Pace(64, 1, 4, 4), Pace(16, 4, 4, 2)


class Layer(NamedTuple):
    """A norm's input, its table, and the slopes of the PReLU after it, if there is one."""

    source: Tensor
    norm: Tensor
    slopes: Tensor | None = None


@triton.jit
def _activation(norm, slopes, channels, own):
    slope = 1.0
    if slopes is not None:
        slope = per_channel(slopes, 0, channels, own)
    return per_channel(norm, SCALE, channels, own), per_channel(norm, SHIFT, channels, own), slope


@triton.jit
def _through_activation(gradient, x, activation):
    """Give the gradient for the PReLU's input, and the terms of that for its slope."""
    scale, shift, slope = activation
    normal = x * scale + shift
    return tl.where(normal > 0, gradient, slope * gradient), tl.where(normal > 0, 0.0, normal * gradient)


@triton.jit(do_not_specialize=["rows", "height", "width", "downwards"])
def _flow(
    gradient,
    outer,
    outer_norm,
    outer_slopes,
    corrections,
    extra,
    output,
    inner,
    inner_norm,
    inner_slopes,
    sums,
    rows,
    channels,
    height,
    width,
    downwards,
    CORNERS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    lane, lanes, own = own_share(channels)
    if outer is not None:
        outer_activation = _activation(outer_norm, outer_slopes, channels, own)
        tilt, level = per_channel(corrections, 0, channels, own), per_channel(corrections, 1, channels, own)
    if inner is not None:
        inner_activation = _activation(inner_norm, inner_slopes, channels, own)
        mean = per_channel(inner_norm, MEAN, channels, own)
        for_bias = tl.zeros((ROWS, CHANNELS), tl.float32)
        for_weight, for_slope = for_bias, for_bias

    for turn in tl.range(lane, tl.cdiv(rows, ROWS), lanes, num_stages=STAGES):
        row = tile_rows(turn, rows, downwards, ROWS)
        at, live = places(row, channels, own), row < rows
        flowing = tl.load(gradient + at, live, 0).to(tl.float32)
        if inner is not None:  # before the store, which no load may overtake
            inner_x = tl.load(inner + at, live, 0).to(tl.float32)
        if outer is not None:
            x = tl.load(outer + at, live, 0).to(tl.float32)
            if CORNERS:
                corner, is_corner = corner_rows(row, height, width)
                added = tl.load(extra + places(corner, channels, own), live & is_corner, 0)
            elif extra is not None:
                added = tl.load(extra + at, live, 0)
            if outer_slopes is not None:
                flowing = _through_activation(flowing, x, outer_activation)[0]
            flowing = flowing * outer_activation[0] + (x * tilt + level)
            if extra is not None:
                flowing += added.to(tl.float32)
            stored = flowing.to(output.dtype.element_ty)
            tl.store(output + at, stored, live)
            flowing = tl.where(live, stored.to(tl.float32), 0.0)
        if inner is not None:
            if inner_slopes is not None:
                flowing, slope_terms = _through_activation(flowing, inner_x, inner_activation)
                for_slope += slope_terms
            for_bias += flowing
            for_weight += flowing * (inner_x - mean)

    if inner is not None:
        leave_sum(sums, 0, for_weight, lane, lanes, channels, own)
        leave_sum(sums, 1, for_bias, lane, lanes, channels, own)
        if inner_slopes is not None:
            leave_sum(sums, 2, for_slope, lane, lanes, channels, own)


@triton.jit(do_not_specialize=["rows", "lanes"])
def _settle(sums, norm, corrections, gradients, rows, lanes, channels, ACTIVATED: tl.constexpr):
    own = tl.program_id(0) * SUMMED_CHANNELS + tl.arange(0, SUMMED_CHANNELS)
    inverse = tl.load(norm + INVERSE_DEVIATION * channels + own)
    share = tl.load(norm + SCALE * channels + own) / rows.to(tl.float32)
    mean = tl.load(norm + MEAN * channels + own)
    for_weight, for_bias = (
        total(sums, 0, lanes, channels, own) * inverse,
        total(sums, 1, lanes, channels, own),
    )
    if ACTIVATED:
        tl.store(gradients + 2 * channels + own, total(sums, 2, lanes, channels, own))
    tl.store(gradients + own, for_weight)
    tl.store(gradients + channels + own, for_bias)
    tilt = -share * inverse * for_weight
    tl.store(corrections + own, tilt)
    tl.store(corrections + channels + own, -share * for_bias - tilt * mean)


class Sums(NamedTuple):
    """What the first pass finds.

    Attributes:
        corrections: The factor of the input, and the constant, that the second pass adds: ``[2, C]``.
        gradients: For the weight, the bias and any slopes: ``[2 or 3, C]``.
    """

    corrections: Tensor
    gradients: Tensor


def _run(
    pace: Pace,
    gradient: Tensor,
    outer: tuple[Tensor | None, ...],
    inner: Layer | None,
    *,
    downwards: bool,
    corners: bool = False,
) -> Sums | None:
    (rows, lanes, programs), (_, channels, height, width) = pace.grid(gradient), gradient.shape
    scalars = rows, channels, height, width, int(downwards), corners, pace.rows, pace.stages
    if inner is None:
        launch(_flow, programs, (gradient, *outer, *[None] * 4), scalars, num_warps=pace.warps)
        return None
    activated = inner.slopes is not None
    partial = inner.norm.new_empty(2 + activated, lanes, channels)
    launch(_flow, programs, (gradient, *outer, *inner, partial), scalars, num_warps=pace.warps)
    return settle(partial, inner.norm, rows)


def settle(partial: Tensor, norm: Tensor, rows: int) -> Sums:
    """Add up the lanes' sums over ``rows`` values a channel, ``[2 or 3, lanes, C]``."""
    count, lanes, channels = partial.shape
    sums, programs = (
        Sums(norm.new_empty(2, channels), norm.new_empty(count, channels)),
        channels // SUMMED_CHANNELS.value,
    )
    launch(_settle, programs, (partial, norm, *sums), (rows, lanes, channels, count == 3))
    return sums


def sum_up(gradient: Tensor, layer: Layer) -> Sums:
    """The first pass, for the ``gradient`` of a layer's output."""
    sums = _run(SUM, gradient, (None,) * 6, layer, downwards=True)
    assert sums is not None
    return sums


def send_back(gradient: Tensor, layer: Layer, sums: Sums, *, downwards: bool) -> Tensor:
    """The second pass: give the gradient for the layer's input."""
    output = torch.empty_like(layer.source)
    _run(SEND, gradient, (*layer, sums.corrections, None, output), None, downwards=downwards)
    return output


def send_back_and_sum_up(
    gradient: Tensor, outer: Layer, sums: Sums, extra: Tensor | None, inner: Layer
) -> tuple[Tensor, Sums]:
    """The second pass of ``outer``, whose input is the output of ``inner``, and the first pass of that.

    ``extra`` is a further gradient for that map, or for every second row and column of it.
    """
    output = torch.empty_like(outer.source)
    corners = extra is not None and extra.shape != output.shape
    tensors = *outer, sums.corrections, extra, output
    inner_sums = _run(BOTH, gradient, tensors, inner, downwards=False, corners=corners)
    assert inner_sums is not None
    return output, inner_sums
