"""Batch samplers, and the loader that hands their batches to Lightning."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .image_sets import CachedImages, ImageSet
from .stream import BatchStream
from .unreadable import UnreadableTally


@dataclass(frozen=True)
class ShuffledBatches:
    """One rank's index batches for an epoch of training.

    All batches are full and all ranks get as many: the images left over differ every epoch. A set that
    does not fill one step gives one smaller batch a rank, of at least the two images that BatchNorm needs.

    Attributes:
        position: Gives the epoch, and the batches of it that are already done, when iteration starts.
    """

    images: int
    batch_size: int
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    position: Callable[[], tuple[int, int]] = lambda: (0, 0)

    def __len__(self) -> int:
        return max(1, self.images // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[list[int]]:
        epoch, done = self.position()
        order = np.random.default_rng([self.seed, epoch]).permutation(self.images)
        batch_size = min(self.batch_size, max(2, self.images // self.world_size))
        shape = (len(self), self.world_size, batch_size)
        order = order[: math.prod(shape)] if math.prod(shape) <= self.images else np.resize(order, shape)
        for batch in order.reshape(shape)[done:, self.rank]:
            yield batch.tolist()


def ordered_batches(images: int, batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """One rank's index batches for evaluation. Over all ranks, each image comes exactly once."""
    share = range(rank, images, world_size)
    return [list(share[start : start + batch_size]) for start in range(0, len(share), batch_size)]


class Resumable:
    """A loader whose position comes from the trainer. Having a state tells Lightning that it resumes."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore."""


@dataclass(eq=False)
class DatasetLoader(Resumable):
    """Batches of any map-style dataset. As in ``ImageLoader``, nothing is drawn before it is asked for."""

    dataset: Dataset[Any]
    batches: ShuffledBatches | list[list[int]]
    options: dict[str, Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        yield from DataLoader(self.dataset, batch_sampler=self.batches, **self.options)


class ImageLoader(Resumable):
    """Batches of ``(images, labels)``: uint8 ``[B, 3, H, W]`` in channels-last memory, and int64 ``[B]``.

    Nothing is drawn until the first batch is asked for. Lightning makes its iterator before it has put
    a resumed run's counters right, and a bare DataLoader would prefetch from the wrong place.
    """

    def __init__(
        self,
        images: ImageSet,
        batches: ShuffledBatches | list[list[int]],
        tally: UnreadableTally,
        *,
        workers: int,
        pin: bool,
    ) -> None:
        self.images, self.batches, self.tally, self.pin = images, batches, tally, pin
        if not isinstance(images, CachedImages):
            training = isinstance(batches, ShuffledBatches)
            rows = (
                batches.batch_size
                if isinstance(batches, ShuffledBatches)
                else max(map(len, batches), default=0)
            )
            self._stream = BatchStream(images, batches, rows, workers=workers, pin=pin, persistent=training)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, labels in self._read():
            yield pixels.permute(0, 3, 1, 2), labels

    def _read(self) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(self.images, CachedImages):
            for indices in self.batches:
                yield self.images.take(torch.tensor(indices), self.pin)
            return
        for step, (pixels, labels, failures) in enumerate(self._stream):
            self.tally.add(failures)
            if step == 0 and isinstance(self.batches, ShuffledBatches):
                self._pool_tallies()
            yield pixels, labels

    def _pool_tallies(self) -> None:
        """Gather all ranks' unreadable images, since the 1% rule counts the whole set."""
        if dist.is_available() and dist.is_initialized():
            found: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(found, self.tally.reasons)
            for reasons in found:
                self.tally.add(reasons)
