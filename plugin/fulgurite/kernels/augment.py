"""Centre or resize, colour, warp, flip, normalise, erase and cast in one gather.

A program owns one tile of one output image, through all channels, so the read positions are worked
out once. Each output value costs four cached reads and one write. The colour terms are linear, so
they are applied after the interpolation instead of to its four taps.
"""

import triton
import triton.language as tl
from torch import Tensor

from .tiling import ceil_div

TILE_ROWS, TILE_COLUMNS, WARPS = 16, 16, 2
_COLOR_START = tl.constexpr(6)  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel


@triton.jit
def _clamped(position, side):
    return tl.minimum(tl.where(position > 0, position, 0.0), side - 1.0)  # NaN becomes 0


@triton.jit
def _on_image(position, window, canvas, image, PADDING: tl.constexpr):
    """Along one axis: where in the whole image a canvas position lies, and whether it is to be read."""
    if window is None:
        position -= (canvas - image) >> 1
    else:
        start, end = tl.load(window).to(tl.float32), tl.load(window + 2).to(tl.float32)
        position = start + (position + 0.5) * tl.div_rn(end - start, canvas.to(tl.float32)) - 0.5
    inside = (position >= -0.5) & (position < image - 0.5)
    if PADDING == "reflect":
        period = tl.maximum(2.0 * (image - 1), 1.0)
        position = tl.abs(position - period * tl.floor(position / period + 0.5))
    return _clamped(position, image), inside | (PADDING != "zeros")


@triton.jit
def _taps(position, canvas, image, stride, PADDED: tl.constexpr):
    """Along one axis: the offsets of both neighbours, whether they lie in the image, and the blend."""
    low = position.to(tl.int32)
    blend = position - low.to(tl.float32)
    high = tl.minimum(low + 1, canvas - 1)
    margin = (canvas - image) >> 1
    low, high = low - margin, high - margin
    has_low, has_high = True, True
    if PADDED:
        has_low, has_high = (low >= 0) & (low < image), (high >= 0) & (high < image)
    return low * stride, high * stride, has_low, has_high, blend


@triton.jit
def _covers(box, pixel):
    return (pixel + 0.5 >= tl.load(box).to(tl.float32)) & (pixel + 0.5 < tl.load(box + 2).to(tl.float32))


@triton.jit
def _read(pointer, has_row, has_column, PADDED: tl.constexpr):
    if PADDED:
        return tl.load(pointer, has_row & has_column, 0).to(tl.float32)
    else:
        return tl.load(pointer).to(tl.float32)


@triton.jit(do_not_specialize=["channels", "image_height", "image_width", "height", "width"])
def _augment(
    images,
    output,
    table,
    displacement,
    window,
    erase,
    gain,
    bias,
    channels,
    image_height,
    image_width,
    height,
    width,
    image_stride,
    channel_stride,
    row_stride,
    column_stride,
    CHANNEL_GROUP: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PADDING: tl.constexpr,
    PADDED: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    band = tl.program_id(0) // across
    sample = (band // down).to(tl.int64)
    cell = tl.arange(0, ROWS * COLUMNS)
    row = band % down * ROWS + cell // COLUMNS
    out_column = tl.program_id(0) % across * COLUMNS + cell % COLUMNS
    live = (row < height) & (out_column < width)
    pitch = width
    if WIDE:  # offsets within one image pass 2^31
        pitch = tl.cast(width, tl.int64)
        row_stride, column_stride = tl.cast(row_stride, tl.int64), tl.cast(column_stride, tl.int64)
    plane = pitch * height

    table += sample * (_COLOR_START + 4 * channels)
    angle = tl.load(table)
    cos, sin = tl.cos(angle), tl.sin(angle)
    column = tl.where(tl.load(table + 5) > 0, width - 1 - out_column, out_column)
    half_width, half_height = width * 0.5, height * 0.5
    p = (column - half_width - tl.load(table + 1)) * tl.div_rn(1.0, tl.load(table + 3))
    q = (row - half_height - tl.load(table + 2)) * tl.div_rn(1.0, tl.load(table + 4))
    u = p * cos + q * sin + half_width
    v = q * cos - p * sin + half_height
    if displacement is not None:
        displacement += sample * 2 * plane
        u += tl.load(displacement + (row * pitch + column), live, 0).to(tl.float32)
        v += tl.load(displacement + plane + (row * pitch + column), live, 0).to(tl.float32)
    if window is None and PADDING == "zeros":
        inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        u, v = _clamped(u, width), _clamped(v, height)
        x, y, source_width, source_height = u, v, width, height
    else:
        x, inside_x = _on_image(
            u, None if window is None else window + 4 * sample, width, image_width, PADDING
        )
        y, inside_y = _on_image(
            v, None if window is None else window + 4 * sample + 1, height, image_height, PADDING
        )
        inside, source_width, source_height = inside_x & inside_y, image_width, image_height
    left, right, has_left, has_right, across_blend = _taps(
        x, source_width, image_width, column_stride, PADDED
    )
    top, bottom, has_top, has_bottom, down_blend = _taps(y, source_height, image_height, row_stride, PADDED)
    if erase is not None:
        erased = _covers(erase + 4 * sample, out_column) & _covers(erase + 4 * sample + 1, row)

    images += sample * image_stride
    output += sample * channels * plane
    pixel = row * pitch + out_column
    for group in range(0, channels, CHANNEL_GROUP):
        for member in tl.static_range(CHANNEL_GROUP):
            channel = group + member
            source = images + tl.cast(channel, tl.int64) * channel_stride
            upper = _read(source + (top + left), has_top, has_left, PADDED)
            upper += across_blend * (_read(source + (top + right), has_top, has_right, PADDED) - upper)
            lower = _read(source + (bottom + left), has_bottom, has_left, PADDED)
            lower += across_blend * (_read(source + (bottom + right), has_bottom, has_right, PADDED) - lower)
            value = upper + down_blend * (lower - upper)

            color = table + _COLOR_START + 4 * channel
            contrast = 1 + tl.load(color + 1)
            if images.dtype.element_ty == tl.uint8:
                contrast *= 1 / 255
            value = value * contrast + tl.load(color)
            value += tl.load(color + 2) * (v - half_height) + tl.load(color + 3) * (u - half_width)
            value = tl.where(inside, value, 0.0)
            if gain is not None:
                value = value * tl.load(gain + channel) + tl.load(bias + channel)
            if erase is not None:
                value = tl.where(erased, 0.0, value)
            place = pixel * channels + channel if CHANNELS_LAST else channel * plane + pixel
            tl.store(output + place, value, live)


def augment(images: Tensor, output: Tensor, settings: tuple[Tensor | None, ...], padding: str) -> None:
    """Fill ``output``, which is contiguous or channels-last.

    Args:
        images: ``[N, C, h, w]`` with any strides.
        output: ``[N, C, H, W]``.
        settings: The table, displacement, window, erase box, gain and bias: contiguous, or None.
        padding: ``"zeros"``, ``"edge"`` or ``"reflect"``.
    """
    count, channels, height, width = output.shape
    _, _, image_height, image_width = images.shape
    strides = images.stride()
    span = max(height, image_height) * strides[2] + max(width, image_width) * strides[3]
    on_zero_canvas = padding == "zeros" and settings[2] is None
    _augment[(count * ceil_div(height, TILE_ROWS) * ceil_div(width, TILE_COLUMNS),)](
        images,
        output,
        *settings,
        channels,
        image_height,
        image_width,
        height,
        width,
        *strides,
        CHANNEL_GROUP=channels if channels <= 4 else 1,
        CHANNELS_LAST=not output.is_contiguous(),
        PADDING=padding,
        PADDED=on_zero_canvas and (height > image_height or width > image_width),
        WIDE=max(span, channels * height * width) >= 2**31,
        ROWS=TILE_ROWS,
        COLUMNS=TILE_COLUMNS,
        num_warps=WARPS,
    )
