"""Launch arithmetic in plain Python; Triton's own versions cost microseconds a call."""

import functools

import torch

MOST_SCANNED = 4096  # labels, where every program reads them all: the work grows with their square
NORM_CHANNELS = 64  # that one program of the BatchNorm kernels owns
TILE, DEPTH_TILE = 128, 64  # the margin softmax pads samples and classes to the one, and rows to the other


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def power_of_two(count: int) -> int:
    """Give the smallest power of two that holds ``count``."""
    return 1 << max(count - 1, 0).bit_length()


@functools.cache
def multiprocessors(device: int) -> int:
    """Of the GPU with this index. The interpreter's CPU, whose index is negative, has one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 1
