"""The operations of TrivialAugment and RandAugment, on contiguous uint8 images.

Those that map a level to a level get a table first. For that, a program owns one channel of one image, and
reads it only if its op needs the histogram. Contrast keeps the channel's mean in the table instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .colors import blend, grey

BLOCK, WARPS = 2048, 16
_SHEAR_X, _SHEAR_Y, _TRANSLATE_X, _TRANSLATE_Y, _ROTATE = (tl.constexpr(op) for op in range(1, 6))
_COLOR, _CONTRAST, _SHARPNESS, _POSTERIZE, _SOLARIZE = (tl.constexpr(op) for op in range(7, 12))
_AUTOCONTRAST, _EQUALIZE, _LEVELS = tl.constexpr(12), tl.constexpr(13), tl.constexpr(256)


@triton.jit(do_not_specialize=["channels", "plane"])
def _tables(images, ops, tables, channels, plane, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    op, magnitude = tl.load(ops + program // channels * 2), tl.load(ops + program // channels * 2 + 1)
    level = tl.arange(0, _LEVELS)
    table = level.to(tl.float32)
    if op == _POSTERIZE:
        dropped = 8 - tl.minimum(tl.maximum(magnitude + 0.5, 0.0), 8.0).to(tl.int32)
        table = (level >> dropped << dropped).to(tl.float32)
    if op == _SOLARIZE:
        table = tl.where(table + 1e-3 >= 255 * magnitude, 255 - table, table)
    if (op == _CONTRAST) | (op == _AUTOCONTRAST) | (op == _EQUALIZE):
        counts = tl.zeros((_LEVELS,), tl.int64)
        for start in range(0, plane, BLOCK):
            index = start + tl.arange(0, BLOCK)
            counts += tl.histogram(
                tl.load(images + program * plane + index, index < plane, 0).to(tl.int32), _LEVELS
            )
        counts -= tl.where(level == 0, tl.sum(counts) - plane, 0)  # the reads past the end
        low, high = tl.min(tl.where(counts > 0, level, 255)), tl.max(tl.where(counts > 0, level, 0))
        step = tl.sum(tl.where(level == high, 0, counts)) // 255
        equalized = tl.minimum((tl.cumsum(counts, 0) - counts + step // 2) // tl.maximum(step, 1), 255)
        stretched = (table - low) * 255 / tl.maximum(high - low, 1)
        table = tl.where((op == _EQUALIZE) & (step > 0), equalized.to(tl.float32), table)
        table = tl.where((op == _AUTOCONTRAST) & (high > low), stretched, table)
        table = tl.where(op == _CONTRAST, tl.sum(counts * level).to(tl.float32) / plane, table)
    tl.store(tables + program * _LEVELS + level, table * (1 / 255))


def statistics(images: Tensor, ops: Tensor | None) -> Tensor:
    """Give the tables ``[N, C, 256]`` for ``ops``, ``[N, 2]``: each image's op and magnitude."""
    count, channels, height, width = images.shape
    tables = images.new_empty((count, channels, _LEVELS.value), dtype=torch.float32)
    launch(
        _tables, count * channels, (images, ops, tables), (channels, height * width, BLOCK), num_warps=WARPS
    )
    return tables


@triton.jit
def _level(plane, row, column, height, width, pitch):
    """Read a pixel from 0 to 1, with black beyond the image."""
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return tl.load(plane + row * pitch + column, inside, 0).to(tl.float32) * (1 / 255)


@triton.jit
def _moved(plane, op, magnitude, row, column, height, width, pitch):
    shift = tl.where(magnitude < 0, tl.ceil(magnitude), tl.floor(magnitude))
    x = column + tl.where(op == _SHEAR_X, magnitude * (row + 0.5), tl.where(op == _TRANSLATE_X, -shift, 0.0))
    y = row + tl.where(op == _SHEAR_Y, magnitude * (column + 0.5), tl.where(op == _TRANSLATE_Y, -shift, 0.0))
    angle, middle_x, middle_y = (
        tl.where(op == _ROTATE, magnitude, 0.0) * 0.017453292519943295,
        width - 1,
        height - 1,
    )
    p, q, cos, sin = x - middle_x * 0.5, y - middle_y * 0.5, tl.cos(angle), tl.sin(angle)
    x, y = p * cos - q * sin + middle_x * 0.5, p * sin + q * cos + middle_y * 0.5
    left, top, across, down = (
        tl.floor(x).to(tl.int32),
        tl.floor(y).to(tl.int32),
        x - tl.floor(x),
        y - tl.floor(y),
    )
    value = tl.zeros(row.shape, tl.float32)
    for tap in tl.static_range(4):
        weight = (down if tap // 2 else 1 - down) * (across if tap % 2 else 1 - across)
        value += weight * _level(plane, top + tap // 2, left + tap % 2, height, width, pitch)
    return value


@triton.jit
def _smoothed(plane, value, row, column, height, width, pitch):
    total = 4 * value
    for tap in tl.static_range(9):
        total += _level(plane, row + (tap // 3 - 1), column + (tap % 3 - 1), height, width, pitch)
    return tl.where(
        (row > 0) & (row < height - 1) & (column > 0) & (column < width - 1), total * (1 / 13), value
    )


@triton.jit
def policy_pixel(image, ops, tables, place, height, width, pitch, CHANNELS: tl.constexpr):
    """Give a pixel's channels after its image's op."""
    sample, row, column = place
    op, magnitude = tl.load(ops + 2 * sample), tl.load(ops + 2 * sample + 1)
    tables += sample * CHANNELS * _LEVELS
    own, means, pixel = (), (), ()
    for channel in tl.static_range(CHANNELS):
        own += (_level(image + channel * pitch * height, row, column, height, width, pitch),)  # type: ignore[assignment]
        means += (tl.load(tables + channel * _LEVELS),)  # type: ignore[assignment]
    plain = tl.where(op == _COLOR, grey(own, CHANNELS), tl.where(op == _CONTRAST, grey(means, CHANNELS), 0.0))
    for channel in tl.static_range(CHANNELS):
        plane, value = image + channel * pitch * height, own[channel]  # type: ignore[var-annotated]
        if (op < _SHEAR_X) | (op > _SHARPNESS):
            value = tl.load(tables + channel * _LEVELS + tl.cast(value * 255 + 0.5, tl.int32))
        elif op <= _ROTATE:
            value = _moved(plane, op, magnitude, row, column, height, width, pitch)
        elif op == _SHARPNESS:
            value = blend(value, _smoothed(plane, value, row, column, height, width, pitch), 1 + magnitude)
        else:
            value = blend(value, plain, 1 + magnitude)
        pixel += (value,)  # type: ignore[assignment]
    return pixel
