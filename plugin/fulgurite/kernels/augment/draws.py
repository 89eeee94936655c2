"""Shape random numbers into the table, boxes and mixing shares. In plain torch each takes many launches."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div
from .table import shaped

BLOCK = 128  # images, or cells of the table


@triton.jit(do_not_specialize=["count", "columns"])
def _table(noise, ranges, table, count, columns, BLOCK: tl.constexpr):
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        table + cell, shaped(tl.load(noise + cell, cell < count, 0), ranges, cell % columns), cell < count
    )


def table(noise: Tensor, ranges: Tensor) -> Tensor:
    output, count = noise.new_empty(noise.shape), noise.numel()
    launch(_table, ceil_div(count, BLOCK), (noise, ranges, output), (count, noise.shape[1], BLOCK))
    return output


@triton.jit
def _store_boxes(boxes, sample, mask, left, top, right, bottom):
    tl.store(boxes + 4 * sample, left, mask)
    tl.store(boxes + 4 * sample + 1, top, mask)
    tl.store(boxes + 4 * sample + 2, right, mask)
    tl.store(boxes + 4 * sample + 3, bottom, mask)


@triton.jit(do_not_specialize=["count"])
def _boxes(
    uniform, sizes, lots, boxes, least, most, low, high, height, width, chance, count, BLOCK: tl.constexpr
):
    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, uniform = sample < count, uniform + tl.minimum(sample, count - 1)
    if sizes is not None:
        height, width = tl.load(sizes + sample, mask, 1), tl.load(sizes + count + sample, mask, 1)
    low, high = low + tl.log(height / width), high + tl.log(height / width)
    log_area = tl.log(least + (most - least) * tl.load(uniform))
    first, last = tl.minimum(tl.maximum(log_area, low), high), tl.minimum(tl.maximum(-log_area, low), high)
    log_aspect = first + (last - first) * tl.load(uniform + count)
    excess = tl.maximum(log_area + tl.abs(log_aspect), 0.0)
    across, down = tl.exp((log_area + log_aspect - excess) / 2), tl.exp((log_area - log_aspect - excess) / 2)
    left, top = (1 - across) * tl.load(uniform + 2 * count), (1 - down) * tl.load(uniform + 3 * count)
    if lots is not None:
        is_drawn = (tl.load(lots + sample, mask, 1) < chance).to(tl.float32)
        height, width = height * is_drawn, width * is_drawn
    _store_boxes(
        boxes, sample, mask, left * width, top * height, (left + across) * width, (top + down) * height
    )


def boxes(uniform: Tensor, sizes: Tensor | None, lots: Tensor | None, settings: tuple[float, ...]) -> Tensor:
    """``settings`` are two areas, two log aspects, a height and width for lack of ``sizes``, and a chance."""
    count = uniform.shape[1]
    output = uniform.new_empty((count, 4))
    launch(_boxes, ceil_div(count, BLOCK), (uniform, sizes, lots, output), (count, BLOCK), settings)
    return output


@triton.jit(do_not_specialize=["count"])
def _mixes(
    uniform, shares, boxes, mixup, cutmix, cut_chance, chance, height, width, count, BLOCK: tl.constexpr
):
    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, uniform = sample < count, uniform + tl.minimum(sample, count - 1)
    is_mixed, is_cut = tl.load(uniform) < chance, tl.load(uniform + count) < cut_chance
    radial = tl.exp(tl.log(1 - tl.load(uniform + 2 * count)) / tl.where(is_cut, cutmix, mixup))
    cos = tl.cos(6.283185307179586 * tl.load(uniform + 3 * count))
    share = (1 + cos * tl.sqrt((1 - radial) / tl.maximum(radial + (1 - radial) * cos * cos, 1e-30))) / 2
    share = tl.where(is_mixed, tl.minimum(tl.maximum(share, 0.0), 1.0), 0.0)
    half = tl.where(is_cut, tl.sqrt(share) / 2, 0.0)
    x, y = tl.floor(tl.load(uniform + 4 * count) * width), tl.floor(tl.load(uniform + 5 * count) * height)
    left, right = tl.maximum(x - tl.floor(half * width), 0.0), tl.minimum(x + tl.floor(half * width), width)
    top, bottom = (
        tl.maximum(y - tl.floor(half * height), 0.0),
        tl.minimum(y + tl.floor(half * height), height),
    )
    tl.store(
        shares + sample, tl.where(is_cut, (right - left) * (bottom - top) / (height * width), share), mask
    )
    _store_boxes(boxes, sample, mask, left, top, right, bottom)


def mixes(uniform: Tensor, settings: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """``settings`` are the two alphas, the chances of CutMix and of mixing at all, and height and width."""
    count = uniform.shape[1]
    shares, boxes = uniform.new_empty(count), uniform.new_empty((count, 4))
    launch(_mixes, ceil_div(count, BLOCK), (uniform, shares, boxes), (count, BLOCK), settings)
    return shares, boxes
