"""Classes spread over the ranks of ``torch.distributed``, and what the ranks tell each other."""

import weakref
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .margin_softmax.split import Columns

_NUMBERS_A_MESSAGE = 2**24
_HOST_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def rank_and_ranks() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def host_group() -> Any:
    """All ranks over gloo, for messages that need not wait for their GPUs."""
    if dist.group.WORLD not in _HOST_GROUPS:
        _HOST_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _HOST_GROUPS[dist.group.WORLD]


class Shard(NamedTuple):
    """One rank's run of the classes, each of which has ``group`` rows."""

    classes: int
    group: int
    rank: int = 0
    ranks: int = 1

    @property
    def start(self) -> int:
        return self.classes * self.rank // self.ranks

    @property
    def size(self) -> int:
        return self.classes * (self.rank + 1) // self.ranks - self.start

    @property
    def rows(self) -> slice:
        return slice(self.start * self.group, (self.start + self.size) * self.group)

    def own_labels(self, labels: Tensor) -> Tensor:
        """Count from this shard's first class. Other ranks' classes become ``size``; negative ones stay."""
        own = labels - self.start
        return own.where((labels < 0) | ((own >= 0) & (own < self.size)), self.size)

    def cut(self, whole: Tensor) -> Tensor:
        """This shard's rows, if ``whole`` has those of all."""
        return whole[self.rows] if whole.dim() == 2 and len(whole) == self.classes * self.group else whole

    def collect(self, own: Tensor) -> Tensor:
        """Join all ranks' rows in the first one's host memory, a piece at a time. The others get ``own``."""
        if self.ranks == 1:
            return own
        group, step = self.host_group(), max(_NUMBERS_A_MESSAGE // own.shape[1], 1)
        if self.rank:
            for piece in own.detach().split(step):
                dist.send(piece.cpu().contiguous(), 0, group)
            return own
        whole = own.new_empty(self.classes * self.group, own.shape[1], device="cpu")
        whole[self.rows] = own.detach()
        for rank in range(1, self.ranks):
            for piece in whole[self._replace(rank=rank).rows].split(step):
                dist.recv(piece, rank, group)
        return whole

    def host_group(self) -> Any:
        """A group that talks between the hosts, without waiting for their GPUs."""
        if rank_and_ranks() != (self.rank, self.ranks):
            raise RuntimeError(
                f"This head holds the slice of rank {self.rank} of {self.ranks}, whose process group is "
                "gone. Load a checkpoint into a new head."
            )
        return host_group()


class Exchange(NamedTuple):
    """One step's batches, side by side: each rank's is padded to ``room`` rows, and ours are ``own``.

    Gradients follow DDP, which minimises the mean of the ranks' losses. The centres get that mean's
    gradient; the embeddings get ``ranks`` times it, which DDP's averaging of the backbone undoes.
    """

    ranks: int
    room: int
    own: slice

    @classmethod
    def agreed(cls, shard: Shard, samples: int) -> Self:
        most = torch.tensor(max(samples, 1), device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, shard.host_group())
        room = int(most)
        return cls(shard.ranks, room, slice(shard.rank * room, shard.rank * room + samples))

    def gather(self, rows: Tensor, fill: int) -> Tensor:
        """All ranks' ``rows``, with ``fill`` in the padding."""
        padding = (0, 0) * (rows.dim() - 1) + (0, self.room - len(rows))
        return _Gather.apply(F.pad(rows, padding, value=fill), self)

    def join(self, part: Columns) -> Columns:
        """From each shard's columns for all samples, to those over all classes for our samples."""
        peaks = part.rivals.detach().clone()
        dist.all_reduce(peaks, dist.ReduceOp.MAX)
        terms, target = _Sum.apply(torch.stack([(part.rivals - peaks).exp(), part.target]))[:, self.own]
        return Columns(terms.log() + peaks[self.own], target)

    def total(self, own: Tensor) -> Tensor:
        """The sum over the ranks as a value, with the gradient that makes their mean that sum's."""
        total = own.detach().clone()
        dist.all_reduce(total)
        return total + self.ranks * (own - own.detach())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        gathered = rows.new_empty(exchange.ranks, *rows.shape)
        dist.all_gather(list(gathered), rows.contiguous())
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        ranks, room, own = ctx.exchange
        total = (upstream * ranks).contiguous()
        dist.all_reduce(total)
        return total[own.start : own.start + room], None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        dist.all_reduce(mean := (upstream / dist.get_world_size()).contiguous())
        return mean
