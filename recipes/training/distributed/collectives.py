"""Collectives between the hosts, by which all ranks decide alike without waiting for their GPUs."""

from typing import Any

import torch
import torch.distributed as dist

from fulgurite.ops.shards import host_group, rank_and_world_size


def all_reduce_max(*numbers: int) -> list[int]:
    """The largest of each number over the ranks, all of which must call this in the same order."""
    if rank_and_world_size()[1] == 1:
        return list(numbers)
    values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(values, dist.ReduceOp.MAX, host_group())
    return values.tolist()


def all_gather(value: Any) -> list[Any]:
    """Each rank's value, in their order."""
    if rank_and_world_size()[1] == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, host_group())
    return values
