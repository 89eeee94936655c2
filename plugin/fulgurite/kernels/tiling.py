"""Launch arithmetic in plain Python; Triton's own versions cost microseconds a call."""

import functools

import torch

LARGE_SHARED_BYTES = 200 * 1024  # of a multiprocessor: Hopper has more, and Ampere less
MAX_SCANNED_LABELS = 4096  # where every program reads all labels, the work grows with their square
NORM_CHANNELS = 64  # that one program of the BatchNorm kernels owns
TILE, DIM_TILE = 128, 64  # the margin softmax pads B and C to the first, and D to the second


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def next_power_of_2(count: int) -> int:
    """Give the smallest power of two that holds ``count``."""
    return 1 << max(count - 1, 0).bit_length()


@functools.cache
def multiprocessors(device: int) -> int:
    """Count a GPU's multiprocessors. The interpreter's CPU, whose index is negative, has one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 1


@functools.cache
def is_hopper(device: int) -> bool:
    """Whether this is a GPU for which the largest tiles were sized. The interpreter's CPU is none."""
    return device >= 0 and torch.cuda.get_device_capability(device)[0] == 9
