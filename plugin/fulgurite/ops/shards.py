"""How classes are sharded over the ranks of ``torch.distributed``."""

import weakref
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

_MESSAGE_NUMEL = 2**24
_HOST_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def rank_and_world_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def host_group() -> Any:
    """All ranks over gloo, for messages that need not wait for their GPUs."""
    if dist.group.WORLD not in _HOST_GROUPS:
        _HOST_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _HOST_GROUPS[dist.group.WORLD]


class Shard(NamedTuple):
    """One rank's consecutive classes, each with ``sub_centers`` rows. Pickled heads name this module."""

    classes: int
    sub_centers: int
    rank: int = 0
    world_size: int = 1

    @property
    def start(self) -> int:
        return self.classes * self.rank // self.world_size

    @property
    def size(self) -> int:
        return self.classes * (self.rank + 1) // self.world_size - self.start

    @property
    def total_rows(self) -> int:
        return self.classes * self.sub_centers

    @property
    def rows(self) -> slice:
        return slice(self.start * self.sub_centers, (self.start + self.size) * self.sub_centers)

    def local_labels(self, labels: Tensor) -> Tensor:
        """Count from this shard's first class. Other ranks' classes become ``size``; negative ones stay."""
        own = labels - self.start
        return own.where((labels < 0) | ((own >= 0) & (own < self.size)), self.size)

    def local_rows(self, whole: Tensor) -> Tensor:
        """This shard's rows, if ``whole`` has those of all."""
        return whole[self.rows] if whole.dim() == 2 and len(whole) == self.total_rows else whole

    def gather_rows(self, own: Tensor) -> Tensor:
        """Join all ranks' rows in the first one's host memory, a piece at a time. The others get ``own``."""
        if self.world_size == 1:
            return own
        group, step = self.host_group(), max(_MESSAGE_NUMEL // own.shape[1], 1)
        if self.rank:
            for piece in own.detach().split(step):
                dist.send(piece.cpu().contiguous(), 0, group)
            return own
        whole = own.new_empty(self.total_rows, own.shape[1], device="cpu")
        whole[self.rows] = own.detach()
        for rank in range(1, self.world_size):
            for piece in whole[self._replace(rank=rank).rows].split(step):
                dist.recv(piece, rank, group)
        return whole

    def host_group(self) -> Any:
        """A group that talks between the hosts, without waiting for their GPUs."""
        if rank_and_world_size() != (self.rank, self.world_size):
            raise RuntimeError(
                f"This head holds the slice of rank {self.rank} of {self.world_size}, whose process group is "
                "gone. Load a checkpoint into a new head."
            )
        return host_group()
