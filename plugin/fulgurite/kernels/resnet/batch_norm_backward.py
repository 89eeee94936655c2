"""BatchNorm's backward pass, with the PReLU after it.

A norm needs two passes: ``reduce`` sums the gradient against its input, and ``input_grad`` corrects it by
those sums. ``_backward`` does the second for an *outer* norm, the first for the *inner* norm before it, or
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
    INVSTD,
    MEAN,
    SCALE,
    SHIFT,
    SUMMED_CHANNELS,
    LaunchConfig,
    load_splits,
    per_channel,
    program_channels,
    row_offsets,
    store_partial_sum,
    subsampled_rows,
    sum_splits,
    tile_rows,
)

REDUCE, INPUT_GRAD, BOTH = LaunchConfig(64, 3, 4, 2), LaunchConfig(64, 1, 4, 4), LaunchConfig(16, 4, 4, 2)

BOUND = tl.constexpr(2)  # the row of corrections


class Layer(NamedTuple):
    """A norm's input, its stats, and the slopes of the PReLU after it, if there is one."""

    source: Tensor
    stats: Tensor
    slopes: Tensor | None = None


@triton.jit
def load_activation(stats, slopes, channels, channel):
    slope = 1.0
    if slopes is not None:
        slope = per_channel(slopes, 0, channels, channel)
    return per_channel(stats, SCALE, channels, channel), per_channel(stats, SHIFT, channels, channel), slope


@triton.jit
def prelu_backward(gradient, x, activation):
    """Give the gradient for the PReLU's input, and the terms of that for its slope."""
    scale, shift, slope = activation
    normalized = x * scale + shift
    return tl.where(normalized > 0, gradient, slope * gradient), tl.where(
        normalized > 0, 0.0, normalized * gradient
    )


@triton.jit(do_not_specialize=["rows", "height", "width", "reverse"])
def _backward(
    gradient,
    outer,
    outer_stats,
    outer_slopes,
    corrections,
    extra,
    output,
    inner,
    inner_stats,
    inner_slopes,
    sums,
    rows,
    channels,
    height,
    width,
    reverse,
    SUBSAMPLED: tl.constexpr,
    PEAK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    split, splits, channel = program_channels(channels)
    if outer is not None:
        outer_activation = load_activation(outer_stats, outer_slopes, channels, channel)
        x_factor, constant = (
            per_channel(corrections, 0, channels, channel),
            per_channel(corrections, 1, channels, channel),
        )
    if inner is not None:
        inner_activation = load_activation(inner_stats, inner_slopes, channels, channel)
        mean = per_channel(inner_stats, MEAN, channels, channel)
        bias_grad = tl.zeros((ROWS, CHANNELS), tl.float32)
        weight_grad, slope_grad, peak = bias_grad, bias_grad, bias_grad

    for step in tl.range(split, tl.cdiv(rows, ROWS), splits, num_stages=STAGES):
        row = tile_rows(step, rows, reverse, ROWS)
        offsets, mask = row_offsets(row, channels, channel), row < rows
        grad = tl.load(gradient + offsets, mask, 0).to(tl.float32)
        if inner is not None:  # before the store, which no load may overtake
            inner_x = tl.load(inner + offsets, mask, 0).to(tl.float32)
        if outer is not None:
            x = tl.load(outer + offsets, mask, 0).to(tl.float32)
            if SUBSAMPLED:
                subsampled_row, is_subsampled = subsampled_rows(row, height, width)
                added = tl.load(
                    extra + row_offsets(subsampled_row, channels, channel), mask & is_subsampled, 0
                )
            elif extra is not None:
                added = tl.load(extra + offsets, mask, 0)
            if outer_slopes is not None:
                grad = prelu_backward(grad, x, outer_activation)[0]
            grad = grad * outer_activation[0] + (x * x_factor + constant)
            if extra is not None:
                grad += added.to(tl.float32)
            stored = grad.to(output.dtype.element_ty)
            tl.store(output + offsets, stored, mask)
            grad = tl.where(mask, stored.to(tl.float32), 0.0)
        if inner is not None:
            if inner_slopes is not None:
                grad, slope_terms = prelu_backward(grad, inner_x, inner_activation)
                slope_grad += slope_terms
            bias_grad += grad
            weight_grad += grad * (inner_x - mean)
            if PEAK:
                peak = tl.maximum(peak, tl.abs(grad))

    if inner is not None:
        store_partial_sum(sums, 0, weight_grad, split, splits, channels, channel)
        store_partial_sum(sums, 1, bias_grad, split, splits, channels, channel)
        if inner_slopes is not None:
            store_partial_sum(sums, 2, slope_grad, split, splits, channels, channel)
        if PEAK:
            kind: tl.constexpr = 2 if inner_slopes is None else 3
            tl.store(sums + (kind * splits + split) * channels + channel, tl.max(peak, 0))


@triton.jit(do_not_specialize=["rows", "splits"])
def _finalize(
    sums, stats, corrections, gradients, rows, splits, channels, ACTIVATED: tl.constexpr, PEAK: tl.constexpr
):
    channel = tl.program_id(0) * SUMMED_CHANNELS + tl.arange(0, SUMMED_CHANNELS)
    inverse = tl.load(stats + INVSTD * channels + channel)
    scale = tl.load(stats + SCALE * channels + channel)
    share = scale / rows.to(tl.float32)
    mean = tl.load(stats + MEAN * channels + channel)
    weight_grad, bias_grad = (
        sum_splits(sums, 0, splits, channels, channel) * inverse,
        sum_splits(sums, 1, splits, channels, channel),
    )
    if ACTIVATED:
        tl.store(gradients + 2 * channels + channel, sum_splits(sums, 2, splits, channels, channel))
    if PEAK:
        peak = tl.max(load_splits(sums, 3 if ACTIVATED else 2, splits, channels, channel), 0)
        tl.store(corrections + BOUND * channels + channel, peak * scale)
    tl.store(gradients + channel, weight_grad)
    tl.store(gradients + channels + channel, bias_grad)
    x_factor = -share * inverse * weight_grad
    tl.store(corrections + channel, x_factor)
    tl.store(corrections + channels + channel, -share * bias_grad - x_factor * mean)


class Sums(NamedTuple):
    """What the first pass finds.

    Attributes:
        corrections: The factor of the input, and the constant, that the second pass adds: ``[2, C]``.
            If the peak was asked for, a third row bounds the gradient to which they are added.
        gradients: For the weight, the bias and any slopes: ``[2 or 3, C]``.
    """

    corrections: Tensor
    gradients: Tensor


def _run(
    config: LaunchConfig,
    gradient: Tensor,
    outer: tuple[Tensor | None, ...],
    inner: Layer | None,
    *,
    reverse: bool,
    subsampled: bool = False,
    peak: bool = False,
) -> Sums | None:
    (rows, splits, programs), (_, channels, height, width) = config.grid(gradient), gradient.shape
    scalars = rows, channels, height, width, int(reverse), subsampled, peak, config.rows, config.stages
    if inner is None:
        launch(_backward, programs, (gradient, *outer, *[None] * 4), scalars, num_warps=config.warps)
        return None
    activated = inner.slopes is not None
    partial = inner.stats.new_empty(2 + activated + peak, splits, channels)
    launch(_backward, programs, (gradient, *outer, *inner, partial), scalars, num_warps=config.warps)
    return finalize(partial, inner.stats, rows, peak=peak)


def finalize(partial: Tensor, stats: Tensor, rows: int, *, peak: bool = False) -> Sums:
    """Add up the splits' sums over ``rows`` values a channel, ``[2 or 3, splits, C]`` and any ``peak``."""
    kinds, splits, channels = partial.shape
    sums = Sums(stats.new_empty(2 + peak, channels), stats.new_empty(kinds - peak, channels))
    scalars = rows, splits, channels, kinds - peak == 3, peak
    launch(_finalize, channels // SUMMED_CHANNELS.value, (partial, stats, *sums), scalars)
    return sums


def reduce(gradient: Tensor, layer: Layer, *, peak: bool = False) -> Sums:
    """Sum the ``gradient`` of a layer's output over the rows, with any ``peak``: the first pass."""
    sums = _run(REDUCE, gradient, (None,) * 6, layer, reverse=True, peak=peak)
    assert sums is not None
    return sums


def input_grad(gradient: Tensor, layer: Layer, sums: Sums, *, reverse: bool) -> Tensor:
    """Give the gradient for the layer's input: the second pass."""
    output = torch.empty_like(layer.source)
    _run(INPUT_GRAD, gradient, (*layer, sums.corrections, None, output), None, reverse=reverse)
    return output


def input_grad_and_reduce(
    gradient: Tensor, outer: Layer, sums: Sums, extra: Tensor | None, inner: Layer, *, peak: bool
) -> tuple[Tensor, Sums]:
    """Fuse ``input_grad`` of ``outer`` with ``reduce`` of ``inner``, whose output is its input.

    ``extra`` is a further gradient for that map, or for every second row and column of it.
    """
    output = torch.empty_like(outer.source)
    subsampled = extra is not None and extra.shape != output.shape
    tensors = *outer, sums.corrections, extra, output
    inner_sums = _run(BOTH, gradient, tensors, inner, reverse=False, subsampled=subsampled, peak=peak)
    assert inner_sums is not None
    return output, inner_sums
