"""Small tensors of settings on the device, made without a copy from the host."""

import functools

import torch
from torch import Tensor

Rows = tuple[tuple[float, ...], ...]


def device_constants(rows: Rows, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Give each row of numbers as a tensor, which the caller must not change.

    A copy from the host would wait for the GPU and cannot be captured. A graph gets tensors of its
    own, because it would outlive those that the cache drops.
    """
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return _fill(rows, dtype, device)
    return _cached_fill(rows, dtype, device)


def _fill(rows: Rows, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.stack([torch.full((), x, dtype=dtype, device=device) for x in row]) for row in rows)


_cached_fill = functools.lru_cache(maxsize=64)(_fill)
