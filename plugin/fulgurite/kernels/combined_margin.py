"""The combined margin, alone and as a helper for the fused head.

A program of ``_combined_margin`` owns one block of one row, which it reads and writes once.
"""

import triton
import triton.language as tl
from torch import Tensor

from .labels import assert_in_range
from .launch import KEEP_ASSERTS, launch
from .tiling import ceil_div

BLOCK = 1024
_PI = tl.constexpr(3.141592653589793)
_EPS = tl.constexpr(1e-4)  # keeps acos and the slope finite; the plain path has the same


@triton.jit
def _clamp(x, low, high):
    """Unlike ``tl.clamp``, this lets NaN through."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _acos(x):
    """Abramowitz and Stegun 4.4.46, good to 2e-8. The interpreter cannot call libdevice."""
    a = tl.abs(x)
    series = -0.0012624911 * a + 0.0066700901
    series = series * a - 0.0170881256
    series = series * a + 0.0308918810
    series = series * a - 0.0501743046
    series = series * a + 0.0889789874
    series = series * a - 0.2145988016
    series = series * a + 1.5707963050
    angle = tl.sqrt_rn(1 - a) * series
    return tl.where(x < 0, _PI - angle, angle)


@triton.jit
def margin_and_slope(cosine, m1, m2, m3, UNIT_SLOPE: tl.constexpr):
    cosine = _clamp(cosine, _EPS - 1, 1 - _EPS)
    angle = _clamp(m1 * _acos(cosine) + m2, 0.0, _PI - _EPS)
    slope = _clamp(m1 * tl.sin(angle) / tl.sqrt_rn((1 - cosine) * (1 + cosine)), 0.0, 2.0)
    return tl.cos(angle) - m3, tl.where(UNIT_SLOPE, 1.0, slope)


@triton.jit(do_not_specialize=["cosine_row_stride", "cosine_column_stride"])
def _combined_margin(
    source,
    output,
    cosine,
    labels,
    classes,
    row_stride,
    column_stride,
    cosine_row_stride,
    cosine_column_stride,
    m1,
    m2,
    m3,
    UNIT_SLOPE: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    blocks = tl.cdiv(tl.cast(classes, tl.int64), BLOCK)
    row, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    columns = start + tl.arange(0, BLOCK)
    values = tl.load(source + row * row_stride + columns * column_stride, columns < classes).to(tl.float32)
    label = tl.load(labels + row)
    assert_in_range(label, classes)
    if (label >= start) & (label < tl.minimum(start + BLOCK, classes)):
        target = tl.load(cosine + row * cosine_row_stride + label * cosine_column_stride).to(tl.float32)
        target, slope = margin_and_slope(target, m1, m2, m3, UNIT_SLOPE)
        values = tl.where(columns == label, values * slope if BACKWARD else target, values)
    tl.store(output + row * classes + columns, values, columns < classes)


def combined_margin(
    cosine: Tensor,
    labels: Tensor,
    grad_output: Tensor | None,
    m1: float,
    m2: float,
    m3: float,
    unit_slope: bool,
) -> Tensor:
    """Give the cosines with their margin or, given the incoming gradient, the cosines' gradient."""
    rows, classes = cosine.shape
    source = cosine if grad_output is None else grad_output
    output = cosine.new_empty(rows, classes)
    launch(
        _combined_margin,
        rows * ceil_div(classes, BLOCK),
        (source, output, cosine, labels),
        (classes, *source.stride(), *cosine.stride(), m1, m2, m3, unit_slope, grad_output is not None, BLOCK),
        **KEEP_ASSERTS,
    )
    return output
