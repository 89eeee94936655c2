"""The steps that need only the pixel at hand, with which any pass may end.

A pixel is a tuple of its channels. Its program belongs to one image, so all threads take the same branches.
"""

import triton
import triton.language as tl

from .sampling import in_box

BEFORE_CONTRAST, FROM_CONTRAST, SOLARIZE = 1, 2, 4  # the bits of STEPS
_BEFORE, _FROM, _SOLARIZE = (tl.constexpr(bit) for bit in (BEFORE_CONTRAST, FROM_CONTRAST, SOLARIZE))
# The draws that these steps take, each with a row an image, or None. The order is four keys to sort them by.
COLOR_FIELDS = ("brightness", "contrast", "saturation", "hue", "order", "grayscale", "solarize")


def needs_sums(steps: int) -> bool:
    """Whether a pass ends before the contrast, and so has to sum the image's grey."""
    return steps & (BEFORE_CONTRAST | FROM_CONTRAST) == BEFORE_CONTRAST


@triton.jit
def grey(pixel, CHANNELS: tl.constexpr):
    if CHANNELS == 1:
        return pixel[0]
    else:
        return 0.2989 * pixel[0] + 0.587 * pixel[1] + 0.114 * pixel[2]


@triton.jit
def blend(value, plain, factor):
    return tl.minimum(tl.maximum(plain + factor * (value - plain), 0.0), 1.0)


@triton.jit
def _hue_channel(top, chroma, sixths):
    place = sixths - 6 * tl.floor(sixths * (1 / 6))
    return top - chroma * tl.minimum(tl.maximum(tl.minimum(place, 4 - place), 0.0), 1.0)


@triton.jit
def _turn_of(order, sample, OP: tl.constexpr):
    """Count the ops that come before this one."""
    if order is None:
        return tl.full((), OP, tl.int32)
    else:
        own, turn = tl.load(order + 4 * sample + OP), 0
        for other in tl.static_range(4):
            key = tl.load(order + 4 * sample + other)
            turn += (key <= own if other < OP else key < own).to(tl.int32)
        return turn


@triton.jit
def _draw_of(field, sample, NEUTRAL: tl.constexpr):
    if field is None:
        return tl.full((), NEUTRAL, tl.float32)
    else:
        return tl.load(field + sample).to(tl.float32)


@triton.jit
def _jitter(pixel, sample, fields, mean, CHANNELS: tl.constexpr, STEPS: tl.constexpr):
    red, green, blue = pixel[0], pixel[CHANNELS // 2], pixel[CHANNELS - 1]
    brightnesses, contrasts, saturations, hues, order, grayscale = fields
    brightness, contrast = _draw_of(brightnesses, sample, 1), _draw_of(contrasts, sample, 1)
    saturation, hue = _draw_of(saturations, sample, 1), _draw_of(hues, sample, 0)
    turns = (
        _turn_of(order, sample, 0),
        _turn_of(order, sample, 1),
        _turn_of(order, sample, 2),
        _turn_of(order, sample, 3),
    )
    for turn in range(0 if _BEFORE & STEPS else turns[1], 4 if _FROM & STEPS else turns[1]):
        if (turn == turns[0]) & (brightness != 1):
            red, green = blend(red, 0.0, brightness), blend(green, 0.0, brightness)
            blue = blend(blue, 0.0, brightness)
        if mean is not None:  # noqa: SIM102 (decided when compiling)
            if (turn == turns[1]) & (contrast != 1):
                red, green = blend(red, mean, contrast), blend(green, mean, contrast)
                blue = blend(blue, mean, contrast)
        if (turn == turns[2]) & (saturation != 1):
            luma = grey((red, green, blue), CHANNELS)
            red, green = blend(red, luma, saturation), blend(green, luma, saturation)
            blue = blend(blue, luma, saturation)
        if (turn == turns[3]) & (hue != 0):
            top = tl.maximum(tl.maximum(red, green), blue)
            chroma = top - tl.minimum(tl.minimum(red, green), blue)
            off_red = tl.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
            sixths = tl.where(top == red, green - blue, off_red) / tl.maximum(chroma, 1e-12) + 6 * hue
            red, green = _hue_channel(top, chroma, sixths + 5), _hue_channel(top, chroma, sixths + 3)
            blue = _hue_channel(top, chroma, sixths + 1)
    if _FROM & STEPS:  # noqa: SIM102
        if _draw_of(grayscale, sample, 0) > 0:
            red = grey((red, green, blue), CHANNELS)
            green, blue = red, red
    return red, green, blue


@triton.jit
def finish(pixel, target, stride, mask, place, settings, mean, GROUP: tl.constexpr, STEPS: tl.constexpr):
    """Take the ``STEPS``, normalise, erase, and store. Gives the grey if the contrast is still to come.

    ``place`` is the sample, first channel, row and column.
    ``settings`` are the normalisation, the erased box, a tuple of six ``COLOR_FIELDS``, and the seventh.
    """
    sample, channel, row, column = place
    normalization, erase, jitter, solarize = settings
    if (_BEFORE | _FROM) & STEPS:
        pixel = _jitter(pixel, sample, jitter, mean, GROUP, STEPS)
    if erase is not None:
        erased = in_box(erase, sample, row, column)
    for member in tl.static_range(GROUP):
        value = pixel[member]
        if _SOLARIZE & STEPS:
            value = tl.where(value >= tl.load(solarize + sample), 1 - value, value)
        if normalization is not None:
            gain_and_bias = normalization + 2 * (channel + member)
            value = value * tl.load(gain_and_bias) + tl.load(gain_and_bias + 1)
        if erase is not None:
            value = tl.where(erased, 0.0, value)
        if target.dtype.element_ty == tl.uint8:
            value = tl.minimum(tl.maximum(value, 0.0), 1.0) * 255 + 0.5
        tl.store(target + member * stride, value, mask)
    if (_BEFORE | _FROM) & STEPS == _BEFORE:
        return tl.where(mask, grey(pixel, GROUP), 0.0)
    else:
        return 0.0
