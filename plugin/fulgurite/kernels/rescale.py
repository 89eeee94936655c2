"""Multiply a tensor in place by a number that lives on the device, unless that number is 1.

The grid is small and each program strides over the tensor, so the usual case moves no bytes.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiling import ceil_div

BLOCK, MAX_PROGRAMS = 4096, 1024


@triton.jit
def _rescale(values, factor, count, BLOCK: tl.constexpr):
    multiplier = tl.load(factor)
    if multiplier != 1:
        step = tl.num_programs(0).to(tl.int64) * BLOCK
        for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, step):
            offsets = start + tl.arange(0, BLOCK)
            tl.store(
                values + offsets,
                tl.load(values + offsets, offsets < count).to(tl.float32) * multiplier,
                offsets < count,
            )


def rescale(values: Tensor, factor: Tensor) -> None:
    count = values.numel()
    launch(_rescale, min(ceil_div(count, BLOCK), MAX_PROGRAMS), (values, factor), (count, BLOCK))
