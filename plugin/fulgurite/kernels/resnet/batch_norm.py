"""BatchNorm's forward pass in training, with the PReLU or the addition that follows it.

``_transform`` reads each input once and writes each output once. On the way it can sum the moments of what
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

# For moments, apply and join below.
MEASURE, APPLY, JOIN = Pace(64, 3, 4, 3), Pace(128, 1, 8, 8), Pace(32, 3, 4, 3)


@triton.jit
def _factors(norm, channels, own):
    if norm is None:
        return 1.0, 0.0
    else:
        return per_channel(norm, SCALE, channels, own), per_channel(norm, SHIFT, channels, own)


@triton.jit
def _value(source, skip, at, live, factors, skip_factors, slope, ACTIVATED: tl.constexpr):
    """Give the result as it will be stored."""
    x = tl.load(source + at, live, 0).to(tl.float32) * factors[0] + factors[1]
    if ACTIVATED:
        x = tl.where(x > 0, x, slope * x)
    if skip is not None:
        x += tl.load(skip + at, live, 0).to(tl.float32) * skip_factors[0] + skip_factors[1]
    return x.to(source.dtype.element_ty)


@triton.jit(do_not_specialize=["rows", "height", "width", "downwards"])
def _transform(
    source,
    norm,
    slopes,
    skip,
    skip_norm,
    output,
    corners,
    sums,
    rows,
    channels,
    height,
    width,
    downwards,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    lane, lanes, own = own_share(channels)
    factors, skip_factors = _factors(norm, channels, own), _factors(skip_norm, channels, own)
    activated: tl.constexpr = slopes is not None
    slope = 1.0
    if activated:
        slope = per_channel(slopes, 0, channels, own)
    if sums is not None:
        pivot = _value(source, skip, own[None, :], True, factors, skip_factors, slope, activated)
        pivot = pivot.to(tl.float32)
        first, second = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)

    for turn in tl.range(lane, tl.cdiv(rows, ROWS), lanes, num_stages=STAGES):
        row = tile_rows(turn, rows, downwards, ROWS)
        at, live = places(row, channels, own), row < rows
        x = _value(source, skip, at, live, factors, skip_factors, slope, activated)
        if output is not None:
            tl.store(output + at, x, live)
        if corners is not None:
            corner, is_corner = corner_rows(row, height, width)
            tl.store(corners + places(corner, channels, own), x, live & is_corner)
        if sums is not None:
            offset = tl.where(live, x.to(tl.float32) - pivot, 0.0)
            first += offset
            second += offset * offset

    if sums is not None:
        leave_sum(sums, 0, first, lane, lanes, channels, own)
        leave_sum(sums, 1, second, lane, lanes, channels, own)
        tl.store(sums + 2 * lanes * channels + own[None, :], pivot, lane == 0)


@triton.jit
def _follow(running, value, momentum):
    tl.store(running, (1 - momentum) * tl.load(running).to(tl.float32) + momentum * value)


@triton.jit(do_not_specialize=["rows", "lanes"])
def _settle(
    sums, weight, bias, running_mean, running_variance, batches, norm, momentum, eps, rows, lanes, channels
):
    own = tl.program_id(0) * SUMMED_CHANNELS + tl.arange(0, SUMMED_CHANNELS)
    count = rows.to(tl.float32)
    offset = total(sums, 0, lanes, channels, own) / count
    variance = total(sums, 1, lanes, channels, own) / count - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)  # keeps a NaN
    mean, inverse = tl.load(sums + 2 * lanes * channels + own) + offset, 1 / tl.sqrt_rn(variance + eps)
    scale = tl.load(weight + own).to(tl.float32) * inverse
    tl.store(norm + MEAN * channels + own, mean)
    tl.store(norm + INVERSE_DEVIATION * channels + own, inverse)
    tl.store(norm + SCALE * channels + own, scale)
    tl.store(norm + SHIFT * channels + own, tl.load(bias + own).to(tl.float32) - mean * scale)
    _follow(running_mean + own, mean, momentum)
    _follow(running_variance + own, variance * (count / (count - 1)), momentum)
    if tl.program_id(0) == 0:
        tl.store(batches, tl.load(batches) + 1)


def _run(pace: Pace, tensors: tuple[Tensor | None, ...], *, summing: bool, downwards: bool) -> Tensor | None:
    source = tensors[0]
    assert source is not None
    (rows, lanes, programs), (_, channels, height, width) = pace.grid(source), source.shape
    sums = source.new_empty(2 * lanes + 1, channels, dtype=torch.float32) if summing else None
    scalars = rows, channels, height, width, int(downwards), pace.rows, pace.stages
    launch(_transform, programs, (*tensors, sums), scalars, num_warps=pace.warps)
    return sums


def moments(source: Tensor) -> Tensor:
    """Give the partial sums of a map that was just written, for :func:`settle`."""
    sums = _run(MEASURE, (source, *[None] * 6), summing=True, downwards=True)
    assert sums is not None
    return sums


def settle(sums: Tensor, rows: int, state: tuple[Tensor, ...], momentum: float, eps: float) -> Tensor:
    """Give a norm's table, ``[4, C]``, and update its running statistics.

    Args:
        sums: The lanes' partial moments, and the pivots.
        rows: How many values a channel they cover.
        state: Weight, bias, running mean, running variance and count of batches.
        momentum, eps: As in ``nn.BatchNorm2d``.
    """
    lanes, channels = sums.shape[0] // 2, sums.shape[1]
    norm, programs = sums.new_empty(4, channels), channels // SUMMED_CHANNELS.value
    launch(_settle, programs, (sums, *state, norm), (rows, lanes, channels), (momentum, eps))
    return norm


def apply(source: Tensor, norm: Tensor, slopes: Tensor | None, *, downwards: bool) -> Tensor:
    """Normalise, and with ``slopes`` activate."""
    output = torch.empty_like(source)
    _run(APPLY, (source, norm, slopes, None, None, output, None), summing=False, downwards=downwards)
    return output


def join(
    branch: tuple[Tensor, Tensor, Tensor | None],
    skip: tuple[Tensor | None, Tensor | None],
    output: Tensor,
    corners: Tensor | None,
) -> Tensor:
    """Write the sum of two paths, and give its partial moments.

    Args:
        branch: A map, its norm, and the slopes of a PReLU after that, if any.
        skip: Another map, if any, and its norm, if any.
        output: Receives the sum.
        corners: Receives every second row and column of it.
    """
    sums = _run(JOIN, (*branch, *skip, output, corners), summing=True, downwards=False)
    assert sums is not None
    return sums
