"""Where a position on the canvas lies in the image, and the bilinear or antialiased read there."""

import triton
import triton.language as tl

from .staging import read_byte

# Converting bytes to floats would occupy the slow special-function units. A byte's bits, read as a float,
# are already its value times 2^-149, so the blend's weights and the contrast make up that factor instead.
_BYTE_BOOST, BYTE_REST = tl.constexpr(2.0**120), tl.constexpr(2.0**29 / 255)


@triton.jit
def box_span(boxes, sample, AXIS: tl.constexpr):
    box = boxes + 4 * sample + AXIS
    return tl.load(box).to(tl.float32), tl.load(box + 2).to(tl.float32)


@triton.jit
def in_box(boxes, sample, row, column):
    left, right = box_span(boxes, sample, 0)
    top, bottom = box_span(boxes, sample, 1)
    return (row + 0.5 >= top) & (row + 0.5 < bottom) & (column + 0.5 >= left) & (column + 0.5 < right)


@triton.jit
def projected(matrix, column, row):
    """Take a pixel's index through a homography, which works on continuous positions."""
    x, y = column + 0.5, row + 0.5
    depth = tl.load(matrix + 6) * x + tl.load(matrix + 7) * y + tl.load(matrix + 8)
    across = tl.load(matrix) * x + tl.load(matrix + 1) * y + tl.load(matrix + 2)
    down = tl.load(matrix + 3) * x + tl.load(matrix + 4) * y + tl.load(matrix + 5)
    return tl.div_rn(across, depth) - 0.5, tl.div_rn(down, depth) - 0.5


@triton.jit
def canvas_to_image(window, sample, canvas, image, AXIS: tl.constexpr):
    """Along one axis: the step and the start that take a canvas position into the whole image."""
    if window is None:
        return 1.0, -((canvas - image) >> 1).to(tl.float32)
    else:
        start, end = box_span(window, sample, AXIS)
        return tl.div_rn(end - start, canvas.to(tl.float32)), start


@triton.jit
def clamped(position, side):
    return tl.minimum(tl.where(position > 0, position, 0.0), side - 1.0)  # NaN becomes 0


@triton.jit
def on_image(position, step, start, side, PADDING: tl.constexpr):
    """Along one axis: where in the whole image a canvas position lies, and whether it is to be read."""
    position = start + (position + 0.5) * step - 0.5
    inside = (position >= -0.5) & (position < side - 0.5)
    if PADDING == "reflect":
        period = tl.maximum(2.0 * (side - 1), 1.0)
        position = tl.abs(position - period * tl.floor(position / period + 0.5))
    return clamped(position, side), inside | (PADDING != "zeros")


@triton.jit
def first_tap(position, canvas, image):
    """Along one axis: the first of two neighbours, so that the second is on the canvas, and its share."""
    first = tl.minimum(position.to(tl.int32), tl.maximum(canvas - 2, 0))
    return first - ((canvas - image) >> 1), position - first.to(tl.float32)


@triton.jit
def _read(pointer, row, column, height, width, PADDED: tl.constexpr):
    if pointer.dtype == tl.int32:
        value = read_byte(pointer)
    elif PADDED:
        value = tl.load(pointer, (row >= 0) & (row < height) & (column >= 0) & (column < width), 0)
    else:
        value = tl.load(pointer)
    return value.to(tl.uint32).to(tl.float32, bitcast=True) if value.dtype.is_int() else value.to(tl.float32)


@triton.jit
def bilinear(
    corner, taps, row_stride, column_stride, height, width, PADDED: tl.constexpr, BYTES: tl.constexpr
):
    """Blend the pixel at ``corner`` with its neighbours ``down`` and ``across``, by those shares."""
    top, left, down, across = taps
    whole = _BYTE_BOOST if BYTES else 1.0
    lower, upper = whole * down, whole - whole * down
    blend = upper * (1 - across) * _read(corner, top, left, height, width, PADDED)
    blend += upper * across * _read(corner + column_stride, top, left + 1, height, width, PADDED)
    corner += row_stride
    blend += lower * (1 - across) * _read(corner, top + 1, left, height, width, PADDED)
    return blend + lower * across * _read(corner + column_stride, top + 1, left + 1, height, width, PADDED)


@triton.jit
def antialiased(
    image, x, y, reach_x, reach_y, strides, height, width, GROUP: tl.constexpr, ROUNDS: tl.constexpr
):
    """Give each channel's mean under a triangle that reaches so far to each side, and is cut at the edges."""
    channel_stride, row_stride, column_stride = strides
    whole = _BYTE_BOOST if image.dtype.element_ty == tl.uint8 else 1.0
    left = tl.maximum(tl.floor(x - reach_x) + 1, 0.0).to(tl.int32)
    top = tl.maximum(tl.floor(y - reach_y) + 1, 0.0).to(tl.int32)
    taps_x = tl.minimum(tl.ceil(2 * reach_x).to(tl.int32), width)
    taps_y = tl.minimum(tl.ceil(2 * reach_y).to(tl.int32), height)
    whole /= _triangle_sum(left - x, reach_x, taps_x, width - left)
    share_y = 1 / _triangle_sum(top - y, reach_y, taps_y, height - top)
    zeros = ()
    for _ in tl.static_range(GROUP):
        zeros += (tl.zeros(x.shape, tl.float32),)  # type: ignore[assignment]
    totals = zeros
    for down in range(taps_y):
        line, sums = image + tl.minimum(top + down, height - 1) * row_stride, zeros
        for across in range(taps_x):
            weight = whole * _triangle(left - x, reach_x, across, width - left)
            pixel, more = line + tl.minimum(left + across, width - 1) * column_stride, ()
            for member in tl.static_range(GROUP):
                value = _read(pixel + member * tl.cast(channel_stride, tl.int64), 0, 0, 1, 1, False)
                more += (sums[member] + weight * value,)  # type: ignore[assignment]
            sums = more
        row_weight, added = share_y * _triangle(top - y, reach_y, down, height - top), ()
        for member in tl.static_range(GROUP):
            added += (totals[member] + row_weight * _level(sums[member], ROUNDS),)  # type: ignore[assignment]
        totals = added
    levels = ()
    for member in tl.static_range(GROUP):
        levels += (_level(totals[member], ROUNDS),)  # type: ignore[assignment]
    return levels


@triton.jit
def _level(value, ROUNDS: tl.constexpr):
    """Round a blend of bytes. A half goes up, also when float32 has left it a little short."""
    return tl.floor(value * 2.0**29 + 0.501) * 2.0**-29 if ROUNDS else value


@triton.jit
def _triangle(start, reach, tap, remaining):
    """Weigh a tap, the first of which lies ``start`` from the peak. ``remaining`` taps are on the image."""
    return tl.where(tap < remaining, tl.maximum(reach - tl.abs(start + tap), 0.0), 0.0)


@triton.jit
def _triangle_sum(start, reach, taps, remaining):
    total = tl.zeros(start.shape, tl.float32)
    for tap in range(taps):
        total += _triangle(start, reach, tap, remaining)
    return total
