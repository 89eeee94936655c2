"""The convolutions' maps in 8 bits (e4m3): what a BatchNorm gives, and the gradient for what it takes.

A map is rounded by the pass that computes it, which writes it twice, in two layouts of one byte a value. A
program of that pass owns 64 channels and every n-th tile, which is a block of images at one pixel.

Every scale comes from the current step, so there is no history to store or to share between processes. A map
has one scale, which is known before the pass: it follows from the norm's weights, or from the peak of the
gradient that the first pass of the backward found. A value beyond it saturates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div, multiprocessors, next_power_of_2
from .batch_norm_backward import BOUND, Layer, Sums, load_activation, prelu_backward
from .batch_norm_tiles import CHANNELS, LaunchConfig, per_channel, program_channels

DTYPE = torch.float8_e4m3fn
IMAGES = tl.constexpr(128)  # in a block of the transposed layout
APPLY, INPUT_GRAD = LaunchConfig(IMAGES.value, 1, 8, 3), LaunchConfig(IMAGES.value, 1, 8, 2)
_LARGEST = tl.constexpr(torch.finfo(DTYPE).max)
_REGISTERS = 2**16  # of a multiprocessor
_DEVIATIONS = 64.0  # from the mean, at which the widest channel of a normalised map saturates
_HEADROOM = 4.0  # over a gradient's peak, for the corrections that the second pass adds


class Map(NamedTuple):
    """A feature map in 8 bits.

    Attributes:
        values: ``[B, C, H, W]``, channels-last.
        transposed: The same as ``[⌈B / 128⌉, H, W, C, 128]``, with zeros past the batch.
        scale: One number, which multiplies both.
    """

    values: Tensor
    transposed: Tensor
    scale: Tensor


@triton.jit
def scale_for(magnitudes):
    return tl.maximum(tl.max(magnitudes), 1e-30) / _LARGEST


@triton.jit
def _value(source, gradient, offsets, mask, activation, correction, ACTIVATED: tl.constexpr):
    """Give the norm's output or, with a ``gradient``, that for its input, and zeros past the batch."""
    x = tl.load(source + offsets, mask).to(tl.float32)
    gain, shift, slope = activation
    if gradient is None:
        x = x * gain + shift
        if ACTIVATED:
            x = tl.where(x > 0, x, slope * x)
    else:
        grad = tl.load(gradient + offsets, mask).to(tl.float32)
        if ACTIVATED:
            grad = prelu_backward(grad, x, activation)[0]
        x = grad * gain + (x * correction[0] + correction[1])
    return tl.where(mask, x, 0.0)


@triton.jit(do_not_specialize=["count", "pixels", "reverse"])
def _round_map(
    source,
    stats,
    slopes,
    gradient,
    corrections,
    spread,
    center,
    values,
    transposed,
    scale_out,
    reach,
    count,
    pixels,
    channels,
    reverse,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Write ``_value`` in both layouts. The largest of reach·|spread| + |center| sets the scale."""
    every = tl.arange(0, WIDTH)
    bounds = reach * tl.abs(tl.load(spread + every, every < channels, 0).to(tl.float32))
    if center is not None:
        bounds += tl.abs(tl.load(center + every, every < channels, 0).to(tl.float32))
    scale = scale_for(bounds)
    tl.store(scale_out, scale, tl.program_id(0) == 0)

    split, splits, channel = program_channels(channels)
    gain, shift, slope = load_activation(stats, slopes, channels, channel)
    activation = gain / scale, shift / scale, slope
    activated: tl.constexpr = slopes is not None
    correction = 0.0, 0.0
    if gradient is not None:
        x_factor = per_channel(corrections, 0, channels, channel)
        correction = x_factor / scale, per_channel(corrections, 1, channels, channel) / scale

    # Four images fill a word of the transposed layout, so a thread takes all four.
    tiles, word = tl.cdiv(count, IMAGES) * pixels, tl.arange(0, IMAGES // 4)[:, None]
    image_stride = pixels.to(tl.int64) * channels
    inside = 4 * word * image_stride + channel[None, :]
    inside_transposed = channel[:, None] * IMAGES + tl.arange(0, IMAGES)[None, :]
    for step in tl.range(split, tiles, splits, num_stages=STAGES):
        tile = tl.where(reverse != 0, tiles - 1 - step, step)
        first_image = tile // pixels * IMAGES
        start, left = first_image * image_stride + tile % pixels * channels, count - first_image - 4 * word
        four = ()
        for image in tl.static_range(4):  # all before the first store, which no load may overtake
            offsets = start + image * image_stride + inside
            value = _value(source, gradient, offsets, image < left, activation, correction, activated)
            four = four + (value,)  # type: ignore[assignment]  # noqa: RUF005, as Triton has no *
        for image in tl.static_range(4):
            offsets = tl.max_contiguous(start + image * image_stride + inside, [1, 8])  # as the loads' are
            tl.store(values + offsets, four[image], image < left)
        # Each layout rounds for itself: ptxas 12.8 miscompiles an 8-bit pair that is packed and also split.
        a, b, c, d = four  # type: ignore[misc]
        block = tl.join(tl.join(a, c), tl.join(b, d)).to(transposed.dtype.element_ty)
        block = block.permute(1, 0, 2, 3).reshape(CHANNELS, IMAGES)
        tl.store(transposed + tile.to(tl.int64) * channels * IMAGES + inside_transposed, block)


def _run(
    config: LaunchConfig, layer: Layer, tensors: tuple[Tensor | None, ...], reach: float, reverse: bool
) -> Map:
    count, channels, height, width = layer.source.shape
    blocks, columns = ceil_div(count, IMAGES.value), channels // CHANNELS.value
    rounded = Map(
        torch.empty_like(layer.source, dtype=DTYPE),
        layer.source.new_empty(blocks, height, width, channels, IMAGES.value, dtype=DTYPE),
        layer.stats.new_empty(1),
    )
    resident = multiprocessors(layer.source.get_device()) * config.programs_per_sm
    splits = min(max(resident // columns, 1), blocks * height * width)
    scalars = count, height * width, channels, int(reverse), next_power_of_2(channels), config.stages
    threads = config.programs_per_sm * config.warps * 32  # which must all fit in the registers at once
    options = {"num_warps": config.warps, "maxnreg": _REGISTERS // threads // 8 * 8}
    launch(_round_map, splits * columns, (*layer, *tensors, *rounded), scalars, (reach,), **options)
    return rounded


def apply(layer: Layer, weight: Tensor, bias: Tensor, *, reverse: bool) -> Map:
    """As ``batch_norm.apply``, for a norm of this ``weight`` and ``bias``."""
    return _run(APPLY, layer, (None, None, weight, bias), _DEVIATIONS, reverse)


def input_grad(gradient: Tensor, layer: Layer, sums: Sums, *, reverse: bool) -> Map:
    """As ``batch_norm_backward.input_grad``, from ``sums`` that include the peak."""
    tensors = gradient, sums.corrections, sums.corrections[BOUND.value], None
    return _run(INPUT_GRAD, layer, tensors, _HEADROOM, reverse)
