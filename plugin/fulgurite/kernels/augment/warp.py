"""Centre or resize, colour, warp, flip, normalise, erase and cast in one gather.

A program owns a few tiles side by side in one output image, and reads that image's draws once for
them all. Each output value costs four cached reads and one write. Colour and normalisation are linear,
so they become four coefficients a channel, applied after the interpolation instead of to its taps.
Waiting for the first read of each cache line would be most of the time, so a program asks for its rows ahead.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div
from .sampling import BYTE_REST, bilinear, box_span, canvas_to_image, clamped, first_tap, on_image

TILE_ROWS, TILE_COLUMNS, MAX_TILES, WARPS = 16, 16, 32, 4
REGISTERS = 72  # for each thread. Left to itself, ptxas saves some by making the reads wait for each other
PREFETCH = "prefetch.global.L1 [$1];"
_COLOR_START = tl.constexpr(6)  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel


@triton.jit
def _draw(table, ranges, column, UNIFORM: tl.constexpr):
    """Read one draw. With ``ranges``, the table holds standard normal noise that is yet to be shaped."""
    value = tl.load(table + column)
    if ranges is not None:
        if UNIFORM:
            value = tl.erf(value * 0.7071067811865476)
        value = tl.load(ranges + 2 * column) + tl.load(ranges + 2 * column + 1) * value
    return value


@triton.jit
def _coefficients(table, ranges, normalization, channel, BYTES: tl.constexpr):
    """Give the factors of the pixel, of 1, of the row and of the column, and the value of a zero."""
    gain, bias = 1.0, 0.0
    if normalization is not None:
        gain, bias = tl.load(normalization + 2 * channel), tl.load(normalization + 2 * channel + 1)
    at = _COLOR_START + 4 * channel
    contrast = gain * (1 + _draw(table, ranges, at + 1, False)) * (BYTE_REST if BYTES else 1.0)
    offset = gain * _draw(table, ranges, at, False) + bias
    return (
        contrast,
        offset,
        gain * _draw(table, ranges, at + 2, False),
        gain * _draw(table, ranges, at + 3, False),
        bias,
    )


@triton.jit
def _coefficient_rows(table, ranges, normalization, first, GROUP: tl.constexpr, BYTES: tl.constexpr):
    rows = ()
    for member in tl.static_range(GROUP):
        rows += (_coefficients(table, ranges, normalization, first + member, BYTES),)  # type: ignore[assignment]
    return rows


@triton.jit(do_not_specialize=["channels", "image_height", "image_width", "height", "width", "tiles"])
def _augment(
    images,
    output,
    table,
    displacement,
    window,
    erase,
    ranges,
    normalization,
    channels,
    image_height,
    image_width,
    height,
    width,
    tiles,
    image_stride,
    channel_stride,
    row_stride,
    column_stride,
    GROUP: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PADDING: tl.constexpr,
    PADDED: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    across, down = tl.cdiv(width, tiles * COLUMNS), tl.cdiv(height, ROWS)
    band = tl.program_id(0) // across
    sample = (band // down).to(tl.int64)
    first_column = tl.program_id(0) % across * tiles * COLUMNS
    cell = tl.arange(0, ROWS * COLUMNS)
    row = band % down * ROWS + cell // COLUMNS
    pitch = width
    if WIDE:  # offsets within one image pass 2^31
        pitch = tl.cast(width, tl.int64)
        row_stride, column_stride = tl.cast(row_stride, tl.int64), tl.cast(column_stride, tl.int64)
    plane = pitch * height

    table += sample * (_COLOR_START + 4 * channels)
    angle, shift_x = _draw(table, ranges, 0, True), _draw(table, ranges, 1, True)
    cos, sin = tl.cos(angle), tl.sin(angle)
    shrink_x, flip = tl.div_rn(1.0, _draw(table, ranges, 3, True)), _draw(table, ranges, 5, True) > 0
    half_width, half_height = width * 0.5, height * 0.5
    q = (row - half_height - _draw(table, ranges, 2, True)) * tl.div_rn(1.0, _draw(table, ranges, 4, True))
    whole_image: tl.constexpr = window is not None or PADDING != "zeros"
    source_width, source_height = (image_width, image_height) if whole_image else (width, height)
    if whole_image:
        step_x, start_x = canvas_to_image(window, sample, width, image_width, 0)
        step_y, start_y = canvas_to_image(window, sample, height, image_height, 1)
    if erase is not None:
        erase_left, erase_right = box_span(erase, sample, 0)
        erase_top, erase_bottom = box_span(erase, sample, 1)
        row_is_erased = (row + 0.5 >= erase_top) & (row + 0.5 < erase_bottom)
    if displacement is not None:
        displacement += sample * 2 * plane

    for group in range(0, channels, GROUP):
        source = images + sample * image_stride + tl.cast(group, tl.int64) * channel_stride
        target = output + sample * channels * plane + (group if CHANNELS_LAST else group * plane)
        if PREFETCH is not None:  # the pixels that these tiles would read if nothing were warped
            near = tl.minimum(first_column + cell % COLUMNS * tiles, width - 1)
            near = tl.where(flip, width - 1 - near, near)
            ahead = source + (tl.minimum(row, height - 1) * row_stride + near * column_stride)
            for _ in tl.static_range(GROUP):
                tl.inline_asm_elementwise(PREFETCH, "=r,l", [ahead], tl.int32, False, 1)
                ahead += channel_stride
        coefficients = _coefficient_rows(
            table, ranges, normalization, group, GROUP, images.dtype.element_ty == tl.uint8
        )

        for tile in range(tiles):
            out_column = first_column + tile * COLUMNS + cell % COLUMNS
            mask = (row < height) & (out_column < width)
            column = tl.where(flip, width - 1 - out_column, out_column)
            p = (column - half_width - shift_x) * shrink_x
            u, v = p * cos + q * sin + half_width, q * cos - p * sin + half_height
            if displacement is not None:
                u += tl.load(displacement + (row * pitch + column), mask, 0).to(tl.float32)
                v += tl.load(displacement + plane + (row * pitch + column), mask, 0).to(tl.float32)
            if whole_image:
                x, inside_x = on_image(u, step_x, start_x, image_width, PADDING)
                y, inside_y = on_image(v, step_y, start_y, image_height, PADDING)
                inside = inside_x & inside_y
            else:
                inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
                u, v = clamped(u, width), clamped(v, height)
                x, y = u, v
            left, across_share = first_tap(x, source_width, image_width)
            top, down_share = first_tap(y, source_height, image_height)
            corner = source + (top * row_stride + left * column_stride)
            pixel = target + (row * pitch + out_column) * (channels if CHANNELS_LAST else 1)

            taps, blends = (top, left, down_share, across_share), ()
            for _ in tl.static_range(GROUP):  # all reads first, since none may overtake a write
                blend = bilinear(corner, taps, row_stride, column_stride, image_height, image_width, PADDED)
                blends += (blend,)  # type: ignore[assignment]
                corner += channel_stride
            for member in tl.static_range(GROUP):
                contrast, offset, row_ramp, column_ramp, zero = coefficients[member]
                value = blends[member] * contrast + (
                    offset + row_ramp * (v - half_height) + column_ramp * (u - half_width)
                )
                value = tl.where(inside, value, zero)
                if erase is not None:
                    erased = (
                        row_is_erased & (out_column + 0.5 >= erase_left) & (out_column + 0.5 < erase_right)
                    )
                    value = tl.where(erased, 0.0, value)
                tl.store(pixel, value, mask)
                pixel += 1 if CHANNELS_LAST else plane


def augment(images: Tensor, output: Tensor, settings: tuple[Tensor | None, ...], padding: str) -> None:
    """Fill ``output``, which is contiguous or channels-last.

    Args:
        images: ``[N, C, h, w]`` with any strides.
        output: ``[N, C, H, W]``.
        settings: The table, displacement, window, erase box, ranges and normalisation: contiguous, or None.
        padding: ``"zeros"``, ``"edge"`` or ``"reflect"``.
    """
    on_canvas = padding == "zeros" and settings[2] is None
    layout = images.shape, images.stride(), output.shape, not output.is_contiguous()
    programs, scalars = _plan(*layout, padding, on_canvas, images.is_cuda)
    launch(_augment, programs, (images, output, *settings), scalars, num_warps=WARPS, maxnreg=REGISTERS)


@functools.lru_cache(maxsize=256)
def _plan(
    image_shape: tuple[int, ...],
    strides: tuple[int, ...],
    output_shape: tuple[int, ...],
    channels_last: bool,
    padding: str,
    on_canvas: bool,
    on_gpu: bool,
) -> tuple[int, tuple[Any, ...]]:
    """Give the number of programs, and the kernel's arguments from ``channels`` on."""
    count, channels, height, width = output_shape
    (image_height, image_width), (row_stride, column_stride) = image_shape[2:], strides[2:]
    tiles = ceil_div(width, TILE_COLUMNS)
    across = ceil_div(tiles, MAX_TILES)
    span = max(height, image_height) * row_stride + max(width, image_width) * column_stride
    # Masked reads also serve a side of 1, whose second tap may lie beyond the image.
    padded = 1 in (image_height, image_width, height, width) or (
        on_canvas and (height > image_height or width > image_width)
    )
    sizes = channels, image_height, image_width, height, width, ceil_div(tiles, across)
    group = channels if channels <= 4 else 1
    wide = max(span, channels * height * width) >= 2**31
    prefetch = PREFETCH if on_canvas and not padded and on_gpu else None
    variant = group, channels_last, padding, padded, wide, TILE_ROWS, TILE_COLUMNS, prefetch
    return count * ceil_div(height, TILE_ROWS) * across, (*sizes, *strides, *variant)
