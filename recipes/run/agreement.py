"""Let all ranks take the same decision at the same step, without waiting for their GPUs."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def highest(*numbers: int) -> list[int]:
    """The largest of each number over the ranks, all of which must call this in the same order."""
    if _is_alone():
        return list(numbers)
    values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(values, dist.ReduceOp.MAX, _host_group())
    return values.tolist()


def from_all(value: Any) -> list[Any]:
    """Each rank's value, in their order."""
    if _is_alone():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _host_group())
    return values


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def _host_group() -> Any:
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]
