"""Stream batches from decoding processes through a ring buffer in shared memory.

A DataLoader would make, map and free a piece of shared memory for every batch. Here the workers decode
into a ring of batches that is mapped once, and a thread copies each to where the device reads it.
"""

import itertools
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ...errors import UserError
from ...system.signals import shelter_worker
from .image_sets import StreamedImages

_PREFETCH = 2  # batches a worker

Batch = tuple[Tensor, Tensor, dict[str, str]]  # pixels [B, H, W, 3], labels [B], and the skipped paths
_Filled = tuple[int, np.ndarray, dict[str, str]]  # a slot of the ring in place of the pixels


class IndexBatches(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[list[int]]: ...


@dataclass(frozen=True)
class _SlotSampler:
    """Gives each batch of indices the next slot of the ring."""

    stream: "BatchStream"
    count: int

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        yield from zip(itertools.cycle(range(self.count)), self.stream.batches)


@dataclass(frozen=True)
class _RingWriter:
    images: StreamedImages
    ring: Tensor

    def __getitem__(self, task: tuple[int, list[int]]) -> _Filled:
        slot, indices = task
        return slot, *self.images.fill(self.ring.numpy()[slot], indices)


class BatchStream:
    """Iterates over ``batches`` of at most ``rows`` images, in order. Each is the caller's to keep.

    Args:
        workers: Decoding processes. With 0, the caller's own process decodes.
        pin: Whether to give pinned memory.
        persistent: Whether the workers stay from one pass to the next.
    """

    def __init__(
        self,
        images: StreamedImages,
        batches: IndexBatches,
        rows: int,
        *,
        workers: int,
        pin: bool,
        persistent: bool,
    ) -> None:
        self.images, self.batches, self.shape = images, batches, (rows, *images.size, 3)
        self.workers, self.pin, self.persistent = min(workers, len(batches)), pin, persistent
        self._persistent: tuple[DataLoader, Tensor] | None = None
        self._pending: Future | None = None

    def __iter__(self) -> Iterator[Batch]:
        if not self.workers:
            for indices in self.batches:
                pixels = self._empty_batch()
                yield self._batch(pixels, *self.images.fill(pixels.numpy(), indices))
            return
        loader, ring = self._persistent or self._start()
        self._persistent = (loader, ring) if self.persistent else None
        if self._pending:
            self._pending.exception()  # waits for what a pass that was cut short still asked for
        filled, thread = iter(loader), ThreadPoolExecutor(1)
        try:
            self._pending = thread.submit(_collect, filled, ring, self._empty_batch())
            while batch := self._pending.result():
                self._pending = thread.submit(_collect, filled, ring, self._empty_batch())
                yield self._batch(*batch)
        finally:
            thread.shutdown(wait=False)

    def _start(self) -> tuple[DataLoader, Tensor]:
        """Allocate the ring, and make the loader that fills it.

        Taking a batch sends off one more task, so the ring has a slot more than there are tasks.
        """
        slots = min(_PREFETCH * self.workers + 1, len(self.batches))
        try:
            ring = torch.empty(slots, *self.shape, dtype=torch.uint8).share_memory_()
        except RuntimeError as error:
            raise UserError(
                f"{self.workers} decoding processes need {slots * np.prod(self.shape) >> 20:,} MiB of shared "
                "memory, which is not free.\n"
                "Lower data.num_workers, or enlarge /dev/shm (in docker, with --shm-size)."
            ) from error
        loader: DataLoader = DataLoader(
            _RingWriter(self.images, ring),  # type: ignore[arg-type]
            batch_size=None,
            sampler=_SlotSampler(weakref.proxy(self), slots),
            collate_fn=tuple,  # leaves the labels an array, which travels in the message itself
            num_workers=self.workers,
            worker_init_fn=shelter_worker,
            prefetch_factor=_PREFETCH,
            persistent_workers=self.persistent,
            generator=torch.Generator(),  # leaves the global random state alone
        )
        if self.persistent:
            # Collected in one cycle with the trainer, a loader loses its queues first, and then waits 5 s
            # for each worker. Held from outside until then, it ends them at once.
            weakref.finalize(self, id, loader)
        return loader, ring

    def _empty_batch(self) -> Tensor:
        """Allocate a batch in the caller's thread, where the current CUDA device is this rank's."""
        return torch.empty(self.shape, dtype=torch.uint8, pin_memory=self.pin)

    def _batch(self, pixels: Tensor, labels: np.ndarray, failures: dict[str, str]) -> Batch:
        targets = torch.from_numpy(labels)
        return pixels[: len(labels)], targets.pin_memory() if self.pin else targets, failures


def _collect(
    filled: Iterator[_Filled], ring: Tensor, pixels: Tensor
) -> tuple[Tensor, np.ndarray, dict[str, str]] | None:
    if (arrived := next(filled, None)) is None:
        return None
    slot, labels, failures = arrived
    np.copyto(pixels.numpy()[: len(labels)], ring.numpy()[slot, : len(labels)])  # without the GIL
    return pixels, labels, failures
