"""Centre or resize, colour, warp, flip, normalise, erase and cast in one gather.

A program owns a few tiles side by side in one output image, and reads that image's draws once for
them all. Each output value costs one write and four cached reads, or more where it is antialiased. Colour and
normalisation are linear, so they become four coefficients a channel, applied after the interpolation instead
of to its taps. An image of a list has its size and strides in a row of ``layout``, not among the arguments.
Waiting for the first read of each cache line would be most of the time, so a program asks for its rows ahead.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div
from .colors import finish, needs_sums
from .sampling import (
    antialiased,
    bilinear,
    canvas_to_image,
    clamped,
    first_tap,
    in_box,
    on_image,
    projected,
)
from .table import COLOR_START, coefficient_rows, draw

TILE_ROWS, TILE_COLUMNS, MAX_TILES, WARPS = 16, 16, 32, 4
MAX_FILTERED_TILES = 4  # a large photo is many taps, which would leave a few programs running alone
FILTERED_WARPS = 8  # a pixel a thread, since the loops over the taps take many registers
REGISTERS = 72  # for each thread. Left to itself, ptxas saves some by making the reads wait for each other
PREFETCH = "prefetch.global.L1 [$1];"
_LAYOUT_ROW = tl.constexpr(7)  # an offset from the first image, three strides, and C, H and W


@triton.jit(do_not_specialize=["channels", "image_height", "image_width", "height", "width", "tiles"])
def _augment(
    images,
    output,
    table,
    ranges,
    layout,
    displacement,
    window,
    homography,
    keep,
    normalization,
    erase,
    colors,
    sums,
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
    RESAMPLING: tl.constexpr,
    STEPS: tl.constexpr,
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
    if layout is None:
        images += sample * image_stride
    else:
        layout += sample * _LAYOUT_ROW
        images, channel_stride = images + tl.load(layout), tl.load(layout + 1)
        row_stride, column_stride = tl.load(layout + 2), tl.load(layout + 3)
        image_height, image_width = tl.load(layout + 5).to(tl.int32), tl.load(layout + 6).to(tl.int32)
        if not WIDE:
            row_stride, column_stride = row_stride.to(tl.int32), column_stride.to(tl.int32)
    pitch = width
    if WIDE:  # offsets within one image pass 2^31
        pitch = tl.cast(width, tl.int64)
        row_stride, column_stride = tl.cast(row_stride, tl.int64), tl.cast(column_stride, tl.int64)
    plane = pitch * height

    table += sample * (COLOR_START + 4 * channels)
    angle, shift_x = draw(table, ranges, 0, True), draw(table, ranges, 1, True)
    cos, sin = tl.cos(angle), tl.sin(angle)
    shrink_x, flip = tl.div_rn(1.0, draw(table, ranges, 3, True)), draw(table, ranges, 5, True) > 0
    half_width, half_height = width * 0.5, height * 0.5
    shift_y, shrink_y = draw(table, ranges, 2, True), tl.div_rn(1.0, draw(table, ranges, 4, True))
    whole_image: tl.constexpr = window is not None or PADDING != "zeros"
    source_width, source_height = (image_width, image_height) if whole_image else (width, height)
    if whole_image:
        step_x, start_x = canvas_to_image(window, sample, width, image_width, 0)
        step_y, start_y = canvas_to_image(window, sample, height, image_height, 1)
    if RESAMPLING != "bilinear":  # no window that fits the image needs more
        most = tl.maximum(
            tl.div_rn(image_height * 1.0, height * 1.0), tl.div_rn(image_width * 1.0, width * 1.0)
        )
        reach_x = tl.maximum(tl.minimum(tl.abs(step_x), most), 1.0)
        reach_y = tl.maximum(tl.minimum(tl.abs(step_y), most), 1.0)
    if displacement is not None:
        displacement += sample * 2 * plane
    grey = tl.zeros(cell.shape, tl.float32)

    for group in range(0, channels, GROUP):
        source = images + tl.cast(group, tl.int64) * channel_stride
        target = output + sample * channels * plane + (group if CHANNELS_LAST else group * plane)
        if PREFETCH is not None:  # the pixels that these tiles would read if nothing were warped
            near = tl.minimum(first_column + cell % COLUMNS * tiles, width - 1)
            near = tl.where(flip, width - 1 - near, near)
            ahead = source + (tl.minimum(row, height - 1) * row_stride + near * column_stride)
            for _ in tl.static_range(GROUP):
                tl.inline_asm_elementwise(PREFETCH, "=r,l", [ahead], tl.int32, False, 1)
                ahead += channel_stride
        coefficients = coefficient_rows(
            table, ranges, None if STEPS else normalization, group, GROUP, images.dtype.element_ty == tl.uint8
        )

        for tile in range(tiles):
            out_column = first_column + tile * COLUMNS + cell % COLUMNS
            mask = (row < height) & (out_column < width)
            column = tl.where(flip, width - 1 - out_column, out_column)
            p, q = (column, row) if homography is None else projected(homography + 9 * sample, column, row)
            p, q = (p - half_width - shift_x) * shrink_x, (q - half_height - shift_y) * shrink_y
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
            if keep is not None:
                inside &= in_box(keep, sample, row, out_column)

            if RESAMPLING != "bilinear":
                strides = channel_stride, row_stride, column_stride
                blends = antialiased(
                    source,
                    x,
                    y,
                    reach_x,
                    reach_y,
                    strides,
                    image_height,
                    image_width,
                    GROUP,
                    RESAMPLING == "pillow",
                )
            else:
                left, across_share = first_tap(x, source_width, image_width)
                top, down_share = first_tap(y, source_height, image_height)
                corner = source + (top * row_stride + left * column_stride)
                taps, blends = (top, left, down_share, across_share), ()
                for _ in tl.static_range(GROUP):  # all reads first, since none may overtake a write
                    blends += (
                        bilinear(corner, taps, row_stride, column_stride, image_height, image_width, PADDED),
                    )
                    corner += channel_stride
            pixel = ()
            for member in tl.static_range(GROUP):
                contrast, offset, row_ramp, column_ramp, zero = coefficients[member]
                value = blends[member] * contrast + (
                    offset + row_ramp * (v - half_height) + column_ramp * (u - half_width)
                )
                pixel += (tl.where(inside, value, zero),)  # type: ignore[assignment]
            at = target + (row * pitch + out_column) * (channels if CHANNELS_LAST else 1)
            place, settings = (
                (sample, group, row, out_column),
                (normalization if STEPS else None, erase, colors),
            )
            grey += finish(
                pixel, at, 1 if CHANNELS_LAST else plane, mask, place, settings, None, GROUP, STEPS
            )
    if sums is not None:
        tl.store(sums + tl.program_id(0), tl.sum(grey))


def warp(
    images: Tensor,
    output: Tensor,
    geometry: tuple[Tensor | None, ...],
    settings: tuple[Tensor | None, ...],
    steps: int,
    span: int,
    padding: str,
    resampling: str,
) -> Tensor | None:
    """Fill ``output``. ``settings``, ``steps`` and the result are as those of :func:`.adjust.adjust`.

    ``images`` is ``[N, C, h, w]`` with any strides, or the first of a list whose offsets reach ``span``.
    ``geometry`` is the table, ranges, layout, displacement, window, homography and kept box, or None.
    """
    has_window, is_list = geometry[4] is not None, geometry[2] is not None
    source = ((1, 1), (0, 0, 0, 0)) if is_list else (images.shape[2:], images.stride())
    variant = padding, has_window, resampling, steps, span >= 2**31, images.is_cuda
    programs, scalars, options = _plan(*source, output.shape, not output.is_contiguous(), *variant)
    sums = geometry[0].new_empty((len(output), programs // len(output))) if needs_sums(steps) else None  # type: ignore[union-attr]
    launch(
        _augment,
        programs,
        (images, output, *geometry, *settings, sums),
        scalars,
        **options,
    )
    return sums


@functools.lru_cache(maxsize=256)
def _plan(
    image_size: tuple[int, ...],
    strides: tuple[int, ...],
    output_shape: tuple[int, ...],
    channels_last: bool,
    padding: str,
    has_window: bool,
    resampling: str,
    steps: int,
    wide: bool,
    on_gpu: bool,
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    """Give the number of programs, the kernel's arguments from ``channels`` on, and the launch's options."""
    count, channels, height, width = output_shape
    (image_height, image_width), (row_stride, column_stride) = image_size, strides[2:]
    tiles, on_canvas = ceil_div(width, TILE_COLUMNS), padding == "zeros" and not has_window
    antialias = resampling != "bilinear"
    across = ceil_div(tiles, MAX_FILTERED_TILES if antialias else MAX_TILES)
    span = max(height, image_height) * row_stride + max(width, image_width) * column_stride
    # Masked reads also serve a side of 1, whose second tap may lie beyond the image.
    padded = 1 in (image_height, image_width, height, width) or (
        on_canvas and (height > image_height or width > image_width)
    )
    sizes = channels, image_height, image_width, height, width, ceil_div(tiles, across)
    group = channels if channels <= 4 else 1
    wide = wide or max(span, channels * height * width) >= 2**31
    prefetch = PREFETCH if on_canvas and not padded and on_gpu else None
    variant = (
        group,
        channels_last,
        padding,
        padded,
        resampling,
        steps,
        wide,
        TILE_ROWS,
        TILE_COLUMNS,
        prefetch,
    )
    options = {
        "num_warps": FILTERED_WARPS if antialias else WARPS,
        "maxnreg": None if antialias or steps else REGISTERS,
    }
    return count * ceil_div(height, TILE_ROWS) * across, (*sizes, *strides, *variant), options
