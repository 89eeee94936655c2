"""A 3×3 convolution with a padding of 1, and the gradient for its input, on Hopper's tensor cores.

A program owns one pixel of the result, for a block of images and a block of channels. Each operand is then a
plain block of a channels-last map seen as ``[B, H·W·C]``, which the copy engine fetches and pads with zeros
past the batch, and the taps that fall on the padding are skipped rather than multiplied.

The tile is ``[channels, images]``, so that a thread holds few channels and sums them cheaply. Before it ends,
a program sums what the neighbouring BatchNorm would otherwise read the whole map for: the moments of a
convolution, or the first pass of the backward for an input gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..tiling import ceil_div
from .batch_norm_backward import Layer
from .batch_norm_tiles import MEAN, SCALE, SHIFT, merge_splits

IMAGES, CHANNELS = 128, 128  # of a tile; twice the images pay in a forward pass that is narrow or deep
_DEPTH_BYTES, _MAX_STAGES, _SHARED_BYTES_A_WARP = 128, 4, 24 * 1024


@triton.jit
def _taps(at, size, STRIDE: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Along one axis of ``size``: the first source pixel that reaches ``at``, its tap, and how many do."""
    if TRANSPOSED:
        first, last = tl.maximum(at + STRIDE - 2, 0) // STRIDE, (at + 1) // STRIDE
        tap = at + 1 - STRIDE * first
    else:
        first, last = tl.maximum(STRIDE * at - 1, 0), STRIDE * at + 1
        tap = first + 1 - STRIDE * at
    return first, tap, tl.minimum(last, size - 1) - first + 1


@triton.jit
def _reduce(gradient, factor, x, stats, slopes, channel, OUTPUTS: tl.constexpr):
    """Give the sums of ``batch_norm_backward.reduce`` for tiles of ``factor * gradient`` and the input.

    The PReLU is applied to sums over its negative side, which leaves the fewest operations a value.
    """
    mean = tl.load(stats + MEAN * OUTPUTS + channel)
    if slopes is None:
        bias_grad, products = tl.sum(gradient, 1), tl.sum(gradient * x, 1)
        slope_grad = 0.0
    else:
        scale, shift = tl.load(stats + SCALE * OUTPUTS + channel), tl.load(stats + SHIFT * OUTPUTS + channel)
        bend = tl.load(slopes + channel).to(tl.float32) - 1
        negative = tl.where(x * scale[:, None] + shift[:, None] > 0, 0.0, gradient)
        terms = tl.join(tl.join(gradient, negative), tl.join(gradient * x, negative * x))
        plain, with_x = tl.split(tl.sum(terms, 1))
        bias_grad, negative_sum = tl.split(plain)
        products, negative_products = tl.split(with_x)
        bias_grad, products = bias_grad + bend * negative_sum, products + bend * negative_products
        slope_grad = scale * negative_products + shift * negative_sum
    return factor * (products - mean * bias_grad), factor * bias_grad, factor * slope_grad


@triton.jit(do_not_specialize=["height", "width", "source_height", "source_width"])
def _conv(
    source,
    source_scale,
    matrix,
    matrix_scales,
    output,
    norm_input,
    stats,
    slopes,
    sums,
    height,
    width,
    source_height,
    source_width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    PEAK: tl.constexpr,
):
    transposed: tl.constexpr = norm_input is not None
    images: tl.constexpr = output.block_shape[0]
    channels: tl.constexpr = output.block_shape[1]
    depth: tl.constexpr = source.block_shape[1]
    columns: tl.constexpr = OUTPUTS // channels
    blocks: tl.constexpr = INPUTS // depth
    tap_step: tl.constexpr = -STRIDE if transposed else 1

    split, first_channel = tl.program_id(0) // columns, tl.program_id(0) % columns * channels
    first_image, pixel = split // (height * width) * images, split % (height * width)
    y, tap_y, down = _taps(pixel // width, source_height, STRIDE, transposed)
    x, tap_x, across = _taps(pixel % width, source_width, STRIDE, transposed)
    channel = first_channel + tl.arange(0, channels)
    scale = tl.full((channels,), 1.0, tl.float32)
    if source_scale is not None:
        scale = tl.load(source_scale) * tl.load(matrix_scales + channel)

    total, at, steps = tl.zeros((channels, images), tl.float32), 0, down * across * blocks
    tl.assume(steps > 0)
    for _ in range(steps):  # one loop, since only the innermost is pipelined
        tap = tap_y * 3 + tap_x + at // blocks * tap_step
        values = source.load([first_image, (y * source_width + x) * INPUTS + at * depth])
        total = tl.dot(matrix.load([first_channel, tap * INPUTS + at % blocks * depth]), values.T, total)
        ends_line = at == across * blocks - 1
        y, tap_y = tl.where(ends_line, y + 1, y), tl.where(ends_line, tap_y + tap_step, tap_y)
        at = tl.where(ends_line, 0, at + 1)

    sums += split.to(tl.int64) * OUTPUTS + channel
    sums_stride = tl.num_programs(0).to(tl.int64) * channels
    if not transposed:
        tl.store(sums, tl.sum(total, 1) * scale)
        tl.store(sums + sums_stride, tl.sum(total * total, 1) * scale * scale)
    elif PEAK:
        steepest = tl.maximum(tl.abs(tl.load(slopes + channel).to(tl.float32)), 1.0)
        peak = (tl.max(tl.abs(total), 1) * scale).to(output.dtype)  # as stored, so that an overflow shows
        tl.store(sums + 3 * sums_stride, peak.to(tl.float32) * steepest)
    place = [first_image, pixel * OUTPUTS + first_channel]
    output.store(place, (total * scale[:, None]).to(output.dtype).T)
    if transposed:
        inputs = norm_input.load(place).T.to(tl.float32)
        weight_grad, bias_grad, slope_grad = _reduce(total, scale, inputs, stats, slopes, channel, OUTPUTS)
        tl.store(sums, weight_grad)
        tl.store(sums + sums_stride, bias_grad)
        if slopes is not None:
            tl.store(sums + 2 * sums_stride, slope_grad)


def _blocks(tensor: Tensor, *block: int) -> TensorDescriptor:
    """Describe a dense tensor as the matrix that has a row for each of its first index."""
    row = tensor.numel() // tensor.shape[0]
    return TensorDescriptor(tensor, [tensor.shape[0], row], [row, 1], list(block))


def _run(
    source: tuple[Tensor, Tensor | None],
    matrix: tuple[Tensor, Tensor | None],
    output: Tensor,
    stride: int,
    layer: Layer | None = None,
    peak: bool = False,
) -> Tensor:
    (count, outputs, height, width), inputs, itemsize = output.shape, source[0].shape[1], source[0].itemsize
    is_wide = not layer and ceil_div(count, IMAGES) % 2 == 0 and (outputs < CHANNELS or inputs > CHANNELS)
    images = 2 * IMAGES if is_wide else IMAGES
    channels, depth = min(outputs, CHANNELS), min(inputs, _DEPTH_BYTES // itemsize)
    warps = 8 if images * channels > IMAGES * CHANNELS else 4
    stages = min(warps * _SHARED_BYTES_A_WARP // ((images + channels) * depth * itemsize), _MAX_STAGES)
    splits = ceil_div(count, images) * height * width
    kinds = 2 if layer is None or layer.slopes is None else 3 + peak
    sums = output.new_empty(kinds, splits, outputs, dtype=torch.float32)
    with torch.cuda.device_of(output):
        _conv[(splits * outputs // channels,)](
            *(_blocks(source[0], images, depth), source[1], _blocks(matrix[0], channels, depth), matrix[1]),
            _blocks(output, images, channels),
            *((_blocks(layer.source, images, channels), *layer[1:]) if layer else (None, None, None)),
            *(sums, height, width, *source[0].shape[2:], inputs, outputs, stride, peak),
            num_warps=warps,
            num_stages=stages,
            maxnreg=128 if images * channels < IMAGES * CHANNELS else None,  # for four programs at once
        )
    return merge_splits(sums, peak=peak)


def forward(
    source: tuple[Tensor, Tensor | None],
    matrix: tuple[Tensor, Tensor | None],
    stride: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Convolve, and give the result with its partial moments, for ``batch_norm.finalize``.

    Args:
        source: ``[B, C, H, W]``, channels-last, and in 8 bits its scale. C is a power of two from 64.
        matrix: The weights, ``[K, 3, 3, C]`` in memory, and in 8 bits each row's scale. K is such a power.
        stride: 1 or 2.
        dtype: Of the result, in 16 bits.
    """
    count, _, *sides = source[0].shape
    shape = count, len(matrix[0]), *(ceil_div(side, stride) for side in sides)
    output = torch.empty(shape, dtype=dtype, device=source[0].device, memory_format=torch.channels_last)
    return output, _run(source, matrix, output, stride).flatten(0, 1)


def input_grad(
    gradient: tuple[Tensor, Tensor | None],
    matrix: tuple[Tensor, Tensor | None],
    stride: int,
    layer: Layer,
    *,
    peak: bool,
) -> tuple[Tensor, Tensor]:
    """Give the gradient for the input, which is ``layer``'s output, and that layer's partial sums.

    ``matrix`` is ``[C, 3, 3, K]``. The sums are for ``batch_norm_backward.finalize``. ``peak`` needs slopes.
    """
    output = torch.empty_like(layer.source)
    return output, _run(gradient, matrix, output, stride, layer, peak)
