"""Centre or resize, colour, warp, flip, normalise, erase and cast in one gather.

A program owns a band of tiles in one output image, or several, and reads or makes its draws once for
them all. Each output value costs one write and four cached reads, or more where it is antialiased. Colour and
normalisation are linear, so they become four coefficients a channel, applied after the interpolation instead
of to its taps. An image of a list has its size and strides in ``layout``, not among the arguments.
Waiting for the first read of each cache line would be most of the time, so a program asks for its rows ahead,
or copies a small image into shared memory.
"""

import triton
import triton.language as tl

from .colors import COLOR_FIELDS, finish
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
from .staging import finish_copy, start_copy
from .table import coefficient_rows, pick, read_draws


@triton.jit
def _prefetch(source, row, column, strides, GROUP: tl.constexpr):
    ahead = source + (row * strides[1] + column * strides[2])
    for _ in tl.static_range(GROUP):
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [ahead], tl.int32, False, 1)
        ahead += strides[0]


@triton.jit(
    do_not_specialize=[
        "seed",
        "offset",
        "channels",
        "image_height",
        "image_width",
        "height",
        "width",
        "tiles",
    ],
    do_not_specialize_on_alignment=COLOR_FIELDS,
)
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
    brightness,
    contrast,
    saturation,
    hue,
    order,
    grayscale,
    solarize,
    sums,
    seed: tl.uint64,
    offset: tl.uint64,
    channels,
    image_height,
    image_width,
    height,
    width,
    tiles,
    bands,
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
    STAGING: tl.constexpr,
):
    BYTES: tl.constexpr = images.dtype.element_ty == tl.uint8
    if GROUP > 1:
        channels = GROUP
    across, down = tl.cdiv(width, tiles * COLUMNS), tl.cdiv(height, bands * ROWS)
    strip = tl.program_id(0) // across
    sample = (strip // down).to(tl.int64)
    first_column = tl.program_id(0) % across * tiles * COLUMNS
    cell = tl.arange(0, ROWS * COLUMNS)
    first_row = strip % down * bands * ROWS + cell // COLUMNS
    if layout is None:
        images += sample * image_stride
    else:
        own, count = layout + sample, tl.num_programs(0) // (across * down)
        images += (tl.load(own) - tl.load(layout)) // (images.dtype.element_ty.primitive_bitwidth // 8)
        channel_stride, row_stride = tl.load(own + count), tl.load(own + 2 * count)
        column_stride = tl.load(own + 3 * count)
        image_height, image_width = (
            tl.load(own + 4 * count).to(tl.int32),
            tl.load(own + 5 * count).to(tl.int32),
        )
        if not WIDE:
            row_stride, column_stride = row_stride.to(tl.int32), column_stride.to(tl.int32)
    if STAGING is not None:
        staged = start_copy(images, channels * image_height * image_width, STAGING)
    pitch = width
    if WIDE:  # offsets within one image pass 2^31
        pitch = tl.cast(width, tl.int64)
        row_stride, column_stride = tl.cast(row_stride, tl.int64), tl.cast(column_stride, tl.int64)
    plane = pitch * height
    strides = channel_stride, row_stride, column_stride

    draws = read_draws(table, ranges, seed, offset, sample, channels, 0, GROUP)
    angle, shift_x, shift_y = pick(draws, 0), pick(draws, 1), pick(draws, 2)
    cos, sin = tl.cos(angle), tl.sin(angle)
    shrink_x, shrink_y = tl.div_rn(1.0, pick(draws, 3)), tl.div_rn(1.0, pick(draws, 4))
    flip = pick(draws, 5) > 0
    half_width, half_height = width * 0.5, height * 0.5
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
    if STAGING is not None:
        finish_copy(staged)

    for group in range(0, channels, GROUP):
        if STAGING is None:
            source = images + tl.cast(group, tl.int64) * channel_stride
        else:
            source = staged + group * channel_stride
        target = output + sample * channels * plane + (group if CHANNELS_LAST else group * plane)
        if PREFETCH:  # the pixels that these tiles would read if nothing were warped
            near = tl.minimum(first_column + cell % COLUMNS * tiles, width - 1)
            near = tl.where(flip, width - 1 - near, near)
            _prefetch(source, tl.minimum(first_row, height - 1), near, strides, GROUP)
        terms = draws if GROUP > 1 else read_draws(table, ranges, seed, offset, sample, channels, group, 1)
        coefficients = coefficient_rows(terms, None if STEPS else normalization, group, GROUP, BYTES)

        for band in range(bands):
            row = first_row + band * ROWS
            for tile in range(tiles):
                out_column = first_column + tile * COLUMNS + cell % COLUMNS
                mask = (row < height) & (out_column < width)
                column = tl.where(flip, width - 1 - out_column, out_column)
                p, q = (
                    (column, row) if homography is None else projected(homography + 9 * sample, column, row)
                )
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
                            bilinear(
                                corner,
                                taps,
                                row_stride,
                                column_stride,
                                image_height,
                                image_width,
                                PADDED,
                                BYTES,
                            ),
                        )
                        corner += channel_stride
                pixel = ()
                for member in tl.static_range(GROUP):
                    gain, bias, row_ramp, column_ramp, zero = coefficients[member]
                    value = blends[member] * gain + (
                        bias + row_ramp * (v - half_height) + column_ramp * (u - half_width)
                    )
                    pixel += (tl.where(inside, value, zero),)  # type: ignore[assignment]
                at = target + (row * pitch + out_column) * (channels if CHANNELS_LAST else 1)
                place = sample, group, row, out_column
                grey += finish(
                    pixel,
                    at,
                    1 if CHANNELS_LAST else plane,
                    mask,
                    place,
                    (
                        normalization if STEPS else None,
                        erase,
                        (brightness, contrast, saturation, hue, order, grayscale),
                        solarize,
                    ),
                    None,
                    GROUP,
                    STEPS,
                )
    if sums is not None:
        tl.store(sums + tl.program_id(0), tl.sum(grey))
