"""Batch samplers, and the loaders that hand their batches to Lightning."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...errors import UserError
from ...system.signals import block_signals_in_worker
from .image_sets import CachedImages, ImageSet, StreamedImages
from .unreadable import UnreadableTally

_PREFETCH = 2  # batches a worker

_Batch = tuple[Tensor, np.ndarray, dict[str, str]]  # pixels [rows, H, W, 3], labels [B], the skipped paths
_Filled = tuple[int, np.ndarray, dict[str, str]]  # a slot of the ring in place of the pixels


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


@dataclass(frozen=True, kw_only=True, eq=False)
class BalancedBatches(ShuffledBatches):
    """Batches of P identities with K = ``photos`` images each, and as many batches as without balancing.

    Identities take equal turns. A turn takes the next K of the identity's shuffled images, which start over
    when they run out. An identity has one turn in a step of all ranks, or at least in a rank's batch, as long
    as there are enough identities for that.
    """

    labels: np.ndarray
    photos: int

    def __iter__(self) -> Iterator[list[int]]:
        epoch, done = self.position()
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.images)
        order = order[self.labels[order].argsort(kind="stable")]
        _, starts, sizes = np.unique(self.labels[order], return_index=True, return_counts=True)
        turns = self._turns(len(sizes), rng)
        by_identity, earlier = turns.argsort(kind="stable"), np.empty_like(turns)
        earlier[by_identity] = np.arange(len(turns)) - turns[by_identity].searchsorted(turns[by_identity])
        shape = (len(self), self.world_size, -1, 1)
        own = (each.reshape(shape)[done:, self.rank] for each in (turns, earlier))
        for who, turn in zip(*own, strict=True):
            places = starts[who] + (turn * self.photos + np.arange(self.photos)) % sizes[who]
            yield order[places].ravel().tolist()

    def _turns(self, identities: int, rng: np.random.Generator) -> np.ndarray:
        """An epoch's identities, in shuffled rounds that are cut, or repeated, to fill whole batches."""
        in_batch = self.batch_size // self.photos
        in_step = in_batch * self.world_size
        group = in_step if identities >= in_step else in_batch
        in_round, count = max(1, identities // group) * group, len(self) * in_step
        rounds = rng.permuted(np.tile(np.arange(identities), (math.ceil(count / in_round), 1)), axis=1)
        return rounds[:, np.arange(in_round) % identities].ravel()[:count]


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


@dataclass(eq=False)
class ImageLoader(Resumable):
    """Batches of ``(images, labels)``: uint8 ``[B, 3, H, W]`` in channels-last memory, and int64 ``[B]``.

    Nothing is drawn until the first batch is asked for. Lightning makes its iterator before it has put
    a resumed run's counters right, and a bare DataLoader would prefetch from the wrong place.

    A DataLoader would also make, map and free a piece of shared memory for every batch. Here the workers
    decode into a ring of batches that is mapped once, and a thread copies each to where the device reads it.
    The workers of a training loader stay from one epoch to the next.
    """

    images: ImageSet
    batches: ShuffledBatches | list[list[int]]
    tally: UnreadableTally
    _: KW_ONLY
    workers: int
    pin: bool

    def __post_init__(self) -> None:
        self.workers = min(self.workers, len(self.batches))
        self._training = isinstance(self.batches, ShuffledBatches)
        self._persistent: tuple[DataLoader, Tensor] | None = None
        self._pending: Future | None = None

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(self.images, CachedImages):
            for indices in self.batches:
                pixels, targets = self.images.take(torch.tensor(indices), self.pin)
                yield pixels.permute(0, 3, 1, 2), targets
            return
        for step, (pixels, labels, failures) in enumerate(self._stream(self.images)):
            yield pixels[: len(labels)].permute(0, 3, 1, 2), self._count(step, labels, failures)

    def _count(self, step: int, labels: np.ndarray, failures: dict[str, str]) -> Tensor:
        """Tally a batch's failures, and give its labels for the device."""
        self.tally.add(failures)
        if step == 0 and self._training:
            self._pool_tallies()
        return torch.from_numpy(labels).pin_memory() if self.pin else torch.from_numpy(labels)

    def _stream(self, images: StreamedImages) -> Iterator[_Batch]:
        batches = self.batches
        rows = (
            batches.batch_size if isinstance(batches, ShuffledBatches) else max(map(len, batches), default=0)
        )
        shape = (rows, *images.size, 3)

        def empty_batch() -> Tensor:  # is called in this thread, where the current CUDA device is this rank's
            return torch.empty(shape, dtype=torch.uint8, pin_memory=self.pin)

        if not self.workers:
            for indices in batches:
                pixels = empty_batch()
                yield pixels, *images.fill(pixels.numpy(), indices)
            return
        loader, ring = self._persistent or self._start_workers(images, shape)
        if self._pending:
            self._pending.exception()  # waits for what a pass that was cut short still asked for
        filled, thread = iter(loader), ThreadPoolExecutor(1)
        try:
            self._pending = thread.submit(_copy_next, filled, ring, empty_batch())
            while batch := self._pending.result():
                self._pending = thread.submit(_copy_next, filled, ring, empty_batch())
                yield batch
        finally:
            thread.shutdown(wait=False)

    def _start_workers(self, images: StreamedImages, shape: tuple[int, ...]) -> tuple[DataLoader, Tensor]:
        """Allocate the ring, and make the loader that fills it.

        Taking a batch sends off one more task, so the ring has a slot more than there are tasks.
        """
        slots = min(_PREFETCH * self.workers + 1, len(self))
        try:
            ring = torch.empty(slots, *shape, dtype=torch.uint8).share_memory_()
        except RuntimeError as error:
            raise UserError(
                f"{self.workers} decoding processes need {slots * math.prod(shape) >> 20:,} MiB of shared "
                "memory, which is not free.\n"
                "Lower data.num_workers, or enlarge /dev/shm (in docker, with --shm-size)."
            ) from error
        loader = self._data_loader(_RingWriter(images, ring), _SlotSampler(weakref.proxy(self), slots))
        if self._training:
            self._persistent = loader, ring
        return loader, ring

    def _data_loader(self, batches: Any, sampler: Any, pin_memory: bool = False) -> DataLoader:
        """``batches[task]`` makes a whole batch, for each task of the ``sampler``."""
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=tuple,  # leaves the labels an array, which travels in the message itself
            num_workers=self.workers,
            pin_memory=pin_memory,
            worker_init_fn=block_signals_in_worker,
            prefetch_factor=_PREFETCH if self.workers else None,
            persistent_workers=self._training and self.workers > 0,
            generator=torch.Generator(),  # leaves the global random state alone
        )
        if self._training:
            # Collected in one cycle with the trainer, a loader loses its queues first, and then waits 5 s
            # for each worker. Held from outside until then, it ends them at once.
            weakref.finalize(self, id, loader)
        return loader

    def _pool_tallies(self) -> None:
        """Gather all ranks' unreadable images, since the 1% rule counts the whole set."""
        if dist.is_available() and dist.is_initialized():
            found: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(found, self.tally.reasons)
            for reasons in found:
                self.tally.add(reasons)


@dataclass(frozen=True)
class _SlotSampler:
    """Gives each batch of indices the next slot of the ring."""

    loader: ImageLoader
    slots: int

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        yield from zip(itertools.cycle(range(self.slots)), self.loader.batches)


@dataclass(frozen=True)
class _RingWriter:
    images: StreamedImages
    ring: Tensor

    def __getitem__(self, task: tuple[int, list[int]]) -> _Filled:
        slot, indices = task
        return slot, *self.images.fill(self.ring.numpy()[slot], indices)


def _copy_next(filled: Iterator[_Filled], ring: Tensor, pixels: Tensor) -> _Batch | None:
    if (arrived := next(filled, None)) is None:
        return None
    slot, labels, failures = arrived
    np.copyto(pixels.numpy()[: len(labels)], ring.numpy()[slot, : len(labels)])  # without the GIL
    return pixels, labels, failures
