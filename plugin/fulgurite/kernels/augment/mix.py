"""Mixup and CutMix. A program owns a run of one image's values, and reads the same of the image before."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..labels import assert_in_range
from ..launch import KEEP_ASSERTS, launch
from ..tiling import ceil_div
from .sampling import box_span, in_box

BLOCK = 2048


@triton.jit(do_not_specialize=["count", "pixel_stride", "height", "width"])
def _mix(images, output, shares, boxes, count, numel, pixel_stride, height, width, BLOCK: tl.constexpr):
    blocks = tl.cdiv(numel, BLOCK)  # 64 bits wide if an image needs them
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    share = tl.load(shares + sample) + tl.zeros((BLOCK,), tl.float32)
    if boxes is not None:
        left, right = box_span(boxes, sample, 0)
        top, bottom = box_span(boxes, sample, 1)
        if (right > left) & (bottom > top):
            pixel = index // pixel_stride
            share = in_box(boxes, sample, pixel // width % height, pixel % width).to(tl.float32)
    own = tl.load(images + sample * numel + index, index < numel).to(tl.float32)
    other = tl.load(images + (sample + count - 1) % count * numel + index, index < numel).to(tl.float32)
    tl.store(output + sample * numel + index, own * (1 - share) + other * share, index < numel)


def mix(images: Tensor, shares: Tensor, boxes: Tensor | None) -> Tensor:
    """Mix contiguous or channels-last ``[N, C, H, W]`` images."""
    (count, channels, height, width), output = images.shape, torch.empty_like(images)
    numel, pixel_stride = channels * height * width, 1 if images.is_contiguous() else channels
    scalars = count, numel, pixel_stride, height, width, BLOCK
    launch(_mix, count * ceil_div(numel, BLOCK), (images, output, shares, boxes), scalars)
    return output


@triton.jit(do_not_specialize=["count", "classes"])
def _soft_labels(labels, shares, output, count, classes, BLOCK: tl.constexpr):
    blocks = tl.cdiv(classes, BLOCK)
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    label, share = tl.load(labels + sample), tl.load(shares + sample)
    assert_in_range(label, classes)
    is_own, is_other = column == label, column == tl.load(labels + (sample + count - 1) % count)
    row = tl.where(is_own, tl.where(is_other, 1.0, 1 - share), tl.where(is_other, share, 0.0))
    tl.store(output + sample * classes + column, row, column < classes)


def soft_labels(labels: Tensor, shares: Tensor, classes: int) -> Tensor:
    """Mix contiguous class indices ``[N]`` into rows of probabilities."""
    count = labels.shape[0]
    output, programs = shares.new_empty((count, classes)), count * ceil_div(classes, BLOCK)
    launch(_soft_labels, programs, (labels, shares, output), (count, classes, BLOCK), **KEEP_ASSERTS)
    return output
