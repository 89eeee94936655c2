"""BatchNorm's forward pass in training, with the PReLU or the addition that follows it.

``_forward`` reads each input once and writes each output once. On the way it can sum the moments of what
it writes, which spares the next norm a reading. The moments are taken about each channel's first value, so
a mean far from zero costs no precision.
"""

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
    per_channel,
    program_channels,
    row_offsets,
    store_partial_sum,
    subsampled_rows,
    sum_splits,
    tile_rows,
)

MOMENTS, APPLY, ADD_RESIDUAL = (
    LaunchConfig(64, 3, 4, 3),
    LaunchConfig(128, 1, 8, 8),
    LaunchConfig(32, 3, 4, 3),
)


@triton.jit
def _scale_and_shift(stats, channels, channel):
    if stats is None:
        return 1.0, 0.0
    else:
        return per_channel(stats, SCALE, channels, channel), per_channel(stats, SHIFT, channels, channel)


@triton.jit
def _value(source, skip, offsets, mask, affine, skip_affine, slope, ACTIVATED: tl.constexpr):
    """Give the result as it will be stored."""
    x = tl.load(source + offsets, mask, 0).to(tl.float32) * affine[0] + affine[1]
    if ACTIVATED:
        x = tl.where(x > 0, x, slope * x)
    if skip is not None:
        x += tl.load(skip + offsets, mask, 0).to(tl.float32) * skip_affine[0] + skip_affine[1]
    return x.to(source.dtype.element_ty)


@triton.jit(do_not_specialize=["rows", "height", "width", "reverse"])
def _forward(
    source,
    stats,
    slopes,
    skip,
    skip_stats,
    output,
    subsampled,
    sums,
    rows,
    channels,
    height,
    width,
    reverse,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    split, splits, channel = program_channels(channels)
    affine, skip_affine = (
        _scale_and_shift(stats, channels, channel),
        _scale_and_shift(skip_stats, channels, channel),
    )
    activated: tl.constexpr = slopes is not None
    slope = 1.0
    if activated:
        slope = per_channel(slopes, 0, channels, channel)
    if sums is not None:
        pivot = _value(source, skip, channel[None, :], True, affine, skip_affine, slope, activated)
        pivot = pivot.to(tl.float32)
        first, second = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)

    for step in tl.range(split, tl.cdiv(rows, ROWS), splits, num_stages=STAGES):
        row = tile_rows(step, rows, reverse, ROWS)
        offsets, mask = row_offsets(row, channels, channel), row < rows
        x = _value(source, skip, offsets, mask, affine, skip_affine, slope, activated)
        if output is not None:
            tl.store(output + offsets, x, mask)
        if subsampled is not None:
            subsampled_row, is_subsampled = subsampled_rows(row, height, width)
            tl.store(subsampled + row_offsets(subsampled_row, channels, channel), x, mask & is_subsampled)
        if sums is not None:
            offset = tl.where(mask, x.to(tl.float32) - pivot, 0.0)
            first += offset
            second += offset * offset

    if sums is not None:
        store_partial_sum(sums, 0, first, split, splits, channels, channel)
        store_partial_sum(sums, 1, second, split, splits, channels, channel)
        tl.store(sums + 2 * splits * channels + channel[None, :], pivot, split == 0)


@triton.jit
def _update_running(running, value, momentum):
    tl.store(running, (1 - momentum) * tl.load(running).to(tl.float32) + momentum * value)


@triton.jit(do_not_specialize=["rows", "splits"])
def _finalize(
    sums,
    weight,
    bias,
    running_mean,
    running_variance,
    batches,
    stats,
    momentum,
    eps,
    rows,
    splits,
    channels,
    PIVOT: tl.constexpr,
):
    channel = tl.program_id(0) * SUMMED_CHANNELS + tl.arange(0, SUMMED_CHANNELS)
    count = rows.to(tl.float32)
    offset = sum_splits(sums, 0, splits, channels, channel) / count
    variance = sum_splits(sums, 1, splits, channels, channel) / count - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)  # keeps a NaN
    mean = tl.load(sums + 2 * splits * channels + channel) + offset if PIVOT else offset
    inverse = 1 / tl.sqrt_rn(variance + eps)
    scale = tl.load(weight + channel).to(tl.float32) * inverse
    tl.store(stats + MEAN * channels + channel, mean)
    tl.store(stats + INVSTD * channels + channel, inverse)
    tl.store(stats + SCALE * channels + channel, scale)
    tl.store(stats + SHIFT * channels + channel, tl.load(bias + channel).to(tl.float32) - mean * scale)
    _update_running(running_mean + channel, mean, momentum)
    _update_running(running_variance + channel, variance * (count / (count - 1)), momentum)
    if tl.program_id(0) == 0:
        tl.store(batches, tl.load(batches) + 1)


def _run(
    config: LaunchConfig, tensors: tuple[Tensor | None, ...], *, summing: bool, reverse: bool
) -> Tensor | None:
    source = tensors[0]
    assert source is not None
    (rows, splits, programs), (_, channels, height, width) = config.grid(source), source.shape
    sums = source.new_empty(2 * splits + 1, channels, dtype=torch.float32) if summing else None
    scalars = rows, channels, height, width, int(reverse), config.rows, config.stages
    launch(_forward, programs, (*tensors, sums), scalars, num_warps=config.warps)
    return sums


def moments(source: Tensor) -> Tensor:
    """Give the partial sums of a map that was just written, for :func:`finalize`."""
    sums = _run(MOMENTS, (source, *[None] * 6), summing=True, reverse=True)
    assert sums is not None
    return sums


def finalize(sums: Tensor, rows: int, state: tuple[Tensor, ...], momentum: float, eps: float) -> Tensor:
    """Give a norm's ``stats``, ``[4, C]``, and update its running statistics.

    Args:
        sums: The splits' partial moments and, unless those are about zero, a last row of pivots.
        rows: How many values a channel they cover.
        state: Weight, bias, running mean, running variance and count of batches.
        momentum, eps: As in ``nn.BatchNorm2d``.
    """
    (splits, has_pivots), channels = divmod(sums.shape[0], 2), sums.shape[1]
    stats, programs = sums.new_empty(4, channels), channels // SUMMED_CHANNELS.value
    launch(_finalize, programs, (sums, *state, stats), (rows, splits, channels, has_pivots), (momentum, eps))
    return stats


def apply(source: Tensor, stats: Tensor, slopes: Tensor | None, *, reverse: bool) -> Tensor:
    """Normalise, and with ``slopes`` apply a PReLU."""
    output = torch.empty_like(source)
    _run(APPLY, (source, stats, slopes, None, None, output, None), summing=False, reverse=reverse)
    return output


def add_residual(
    branch: tuple[Tensor, Tensor, Tensor | None],
    skip: tuple[Tensor | None, Tensor | None],
    output: Tensor,
    subsampled: Tensor | None,
) -> Tensor:
    """Write the sum of two paths, and give its partial moments.

    Args:
        branch: A map, its stats, and the slopes of a PReLU after that, if any.
        skip: Another map, if any, and its stats, if any.
        output: Receives the sum.
        subsampled: Receives every second row and column of it.
    """
    sums = _run(ADD_RESIDUAL, (*branch, *skip, output, subsampled), summing=True, reverse=False)
    assert sums is not None
    return sums
