"""Small tensors of settings on the device, made without a copy from the host."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..backend import is_recorded

Rows = Callable[..., Sequence[Sequence[float]]]


def device_constant(rows: Rows, dtype: torch.dtype, beside: Tensor, *settings: Hashable) -> Tensor:
    """Give the table ``rows(*settings)`` on the device of ``beside``. The caller must not change it.

    A copy from the host would wait for the GPU and cannot be captured. A graph gets tensors of its
    own, because it would outlive those that the cache drops.
    """
    if is_recorded(beside):
        return _fill(rows, dtype, beside.device, *settings)
    return _cached_fill(rows, dtype, beside.device, *settings)


def _fill(rows: Rows, dtype: torch.dtype, device: torch.device, *settings: Hashable) -> Tensor:
    table = rows(*settings)
    cells = [torch.full((), number, dtype=dtype, device=device) for row in table for number in row]
    return torch.stack(cells).view(len(table), -1)


_cached_fill = functools.lru_cache(maxsize=64)(_fill)
