"""A pass after the warp: read a pixel as it is, through a filter along one axis, or through a policy's op.

A program owns a run of pixels in one image, with all their channels. Each value is read and written once;
a filter's other taps come from the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div
from .colors import COLOR_FIELDS, finish, needs_sums
from .policy import policy_pixel

BLOCK, WARPS = 512, 4


@triton.jit
def _gaussian(line, position, side, stride, sigma):
    """Blur along a ``line`` of pixels, mirrored at its ends."""
    radius = tl.minimum(tl.maximum(tl.ceil(3 * sigma), 0.0), side - 1.0).to(tl.int32)
    total, weights = tl.zeros(position.shape, tl.float32), 0.0
    for offset in range(-radius, radius + 1):
        distance = offset / tl.maximum(sigma, 1e-6)
        weight = tl.exp(-0.5 * distance * distance)
        tap = side - 1 - tl.abs(side - 1 - tl.abs(position + offset))
        total += weight * tl.load(line + tap * stride)
        weights += weight
    return total / weights


@triton.jit
def _shrunk(line, index, side, stride, step):
    """Give the pixel ``index`` of the line once it is ``step`` times shorter."""
    center = (index + 0.5) * step - 0.5
    first = tl.maximum(tl.floor(center - step) + 1, 0.0).to(tl.int32)
    total, weights = tl.zeros(index.shape, tl.float32), tl.zeros(index.shape, tl.float32)
    for offset in range(tl.minimum(tl.ceil(2 * step).to(tl.int32), side)):
        tap = first + offset
        weight = tl.where(tap < side, tl.maximum(step - tl.abs(tap - center), 0.0), 0.0)
        total += weight * tl.load(line + tl.minimum(tap, side - 1) * stride)
        weights += weight
    return total / weights


@triton.jit
def _low_resolution(line, position, side, stride, scale):
    """Enlarge the shrunk line again, which is never stored."""
    length = side.to(tl.float32)
    small = tl.minimum(tl.maximum(tl.floor(scale * length), 1.0), length)
    step = tl.div_rn(length, small)
    at = tl.minimum(tl.maximum(tl.div_rn(position + 0.5, step) - 0.5, 0.0), small - 1)
    before = _shrunk(line, tl.floor(at), side, stride, step)
    after = _shrunk(line, tl.minimum(tl.floor(at) + 1, small - 1), side, stride, step)
    return before + (at - tl.floor(at)) * (after - before)


@triton.jit(do_not_specialize=["channels", "height", "width"], do_not_specialize_on_alignment=COLOR_FIELDS)
def _adjust(
    images,
    output,
    setting,
    statistics,
    normalization,
    erase,
    brightness,
    contrast,
    saturation,
    hue,
    order,
    grayscale,
    solarize,
    sums,
    channels,
    height,
    width,
    READ: tl.constexpr,
    AXIS: tl.constexpr,
    STEPS: tl.constexpr,
    GROUP: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pitch = tl.cast(width, tl.int64) if WIDE else width
    plane = pitch * height
    blocks = tl.cdiv(plane, BLOCK)
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = index < plane
    index = tl.minimum(index, plane - 1)
    row, column = (index // width).to(tl.int32), (index % width).to(tl.int32)
    mean = tl.load(statistics + sample) / plane if READ == "pixel" else None

    for group in range(0, channels, GROUP):
        source = images + (sample * channels + group) * plane
        if READ == "policy":
            pixel = policy_pixel(
                source, setting, statistics, (sample, row, column), height, width, pitch, GROUP
            )
        else:
            pixel = ()
            for member in tl.static_range(GROUP):
                line = source + member * plane + (row * pitch if AXIS else column)
                along = (column, width, 1) if AXIS else (row, height, pitch)
                if READ == "blur":
                    value = _gaussian(line, along[0], along[1], along[2], tl.load(setting + sample))
                elif READ == "resolution":
                    value = _low_resolution(line, along[0], along[1], along[2], tl.load(setting + sample))
                else:
                    value = tl.load(source + member * plane + index)
                pixel += (value,)
        target = output + sample * channels * plane
        target += index * channels + group if CHANNELS_LAST else group * plane + index
        stride, place = 1 if CHANNELS_LAST else plane, (sample, group, row, column)
        grey = finish(
            pixel,
            target,
            stride,
            mask,
            place,
            (normalization, erase, (brightness, contrast, saturation, hue, order, grayscale), solarize),
            mean,
            GROUP,
            STEPS,
        )
        if sums is not None:
            tl.store(sums + tl.program_id(0), tl.sum(grey))


def adjust(
    images: Tensor,
    output: Tensor,
    read: str,
    setting: Tensor | None,
    axis: int,
    statistics: Tensor | None,
    settings: tuple[Tensor | None, ...],
    steps: int,
) -> Tensor | None:
    """Fill ``output``, which is contiguous or channels-last, from contiguous ``images`` of its shape.

    Args:
        images: uint8 for a policy, and otherwise float32.
        output: ``[N, C, H, W]``.
        read: ``"pixel"``, ``"blur"``, ``"resolution"`` or ``"policy"``.
        setting: Each image's sigma, scale, or op and magnitude.
        axis: A filter runs along the columns (0) or the rows (1).
        statistics: The policy's tables, or the sum of each image's grey for the contrast.
        settings: The normalisation, erase box and ``COLOR_FIELDS``, each of which may be None.
        steps: What follows the read, in the bits of ``colors.py``.

    Returns:
        The parts of each image's sum of grey, ``[N, parts]``, if the contrast is still to come.
    """
    count, channels, height, width = output.shape
    blocks = ceil_div(height * width, BLOCK)
    sums = images.new_empty((count, blocks), dtype=torch.float32) if needs_sums(steps) else None
    layout = (
        channels if channels <= 4 else 1,
        not output.is_contiguous(),
        channels * height * width >= 2**31 - BLOCK,
    )
    scalars = channels, height, width, read, axis, steps, *layout, BLOCK
    launch(
        _adjust,
        count * blocks,
        (images, output, setting, statistics, *settings, sums),
        scalars,
        num_warps=WARPS,
    )
    return sums
