"""Where a position on the canvas lies in the image, and the bilinear read there."""

import triton
import triton.language as tl

# Converting bytes to floats would occupy the slow special-function units. A byte's bits, read as a float,
# are already its value times 2^-149, so the blend's weights and the contrast make up that factor instead.
_BYTE_BOOST, BYTE_REST = tl.constexpr(2.0**120), tl.constexpr(2.0**29 / 255)


@triton.jit
def box_span(boxes, sample, AXIS: tl.constexpr):
    box = boxes + 4 * sample + AXIS
    return tl.load(box).to(tl.float32), tl.load(box + 2).to(tl.float32)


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
    if PADDED:
        value = tl.load(pointer, (row >= 0) & (row < height) & (column >= 0) & (column < width), 0)
    else:
        value = tl.load(pointer)
    return (
        value.to(tl.uint32).to(tl.float32, bitcast=True) if value.dtype == tl.uint8 else value.to(tl.float32)
    )


@triton.jit
def bilinear(corner, taps, row_stride, column_stride, height, width, PADDED: tl.constexpr):
    """Blend the pixel at ``corner`` with its neighbours ``down`` and ``across``, by those shares."""
    top, left, down, across = taps
    whole = _BYTE_BOOST if corner.dtype.element_ty == tl.uint8 else 1.0
    lower, upper = whole * down, whole - whole * down
    blend = upper * (1 - across) * _read(corner, top, left, height, width, PADDED)
    blend += upper * across * _read(corner + column_stride, top, left + 1, height, width, PADDED)
    corner += row_stride
    blend += lower * (1 - across) * _read(corner, top + 1, left, height, width, PADDED)
    return blend + lower * across * _read(corner + column_stride, top + 1, left + 1, height, width, PADDED)
