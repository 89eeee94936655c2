"""What the ranks of a sharded head exchange in a step: their batches, and their parts of the softmax."""

from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..shards import Shard
from .split import SoftmaxParts


class GlobalBatch(NamedTuple):
    """All ranks' batches side by side: each is padded to ``padded_size`` rows, and ours are ``own``.

    Gradients follow DDP, which minimises the mean of the ranks' losses. The centres get that mean's
    gradient; the embeddings get ``world_size`` times it, which DDP's averaging undoes.
    """

    world_size: int
    padded_size: int
    own: slice

    @classmethod
    def agree(cls, shard: Shard, samples: int) -> Self:
        most = torch.tensor(max(samples, 1), device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, shard.host_group())
        size = int(most)
        return cls(shard.world_size, size, slice(shard.rank * size, shard.rank * size + samples))

    def gather(self, rows: Tensor, fill: int) -> Tensor:
        """All ranks' ``rows``, with ``fill`` in the padding."""
        padding = (0, 0) * (rows.dim() - 1) + (0, self.padded_size - len(rows))
        return _Gather.apply(F.pad(rows, padding, value=fill), self)

    def join(self, part: SoftmaxParts) -> SoftmaxParts:
        """Turn each shard's parts for all samples into those over all classes for our samples."""
        row_max = part.logsumexp.detach().clone()
        dist.all_reduce(row_max, dist.ReduceOp.MAX)
        local = torch.stack([(part.logsumexp - row_max).exp(), part.target])
        exp_sums, target = _Sum.apply(local)[:, self.own]
        return SoftmaxParts(exp_sums.log() + row_max[self.own], target)

    def total(self, own: Tensor) -> Tensor:
        """The sum over the ranks as a value, with the gradient that makes their mean that sum's."""
        total = own.detach().clone()
        dist.all_reduce(total)
        return total + self.world_size * (own - own.detach())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, global_batch: GlobalBatch) -> Tensor:
        ctx.global_batch = global_batch
        gathered = rows.new_empty(global_batch.world_size, *rows.shape)
        dist.all_gather(list(gathered), rows.contiguous())
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        world_size, padded_size, own = ctx.global_batch
        total = (grad_output * world_size).contiguous()
        dist.all_reduce(total)
        return total[own.start : own.start + padded_size], None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        dist.all_reduce(mean := (grad_output / dist.get_world_size()).contiguous())
        return mean
