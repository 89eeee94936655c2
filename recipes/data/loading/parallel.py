"""Slow work on many image files, spread over the cores."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from ...settings import Fit
from ..images.decode import UnreadableImageError
from ..sources.files import ImageFiles
from .unreadable import UnreadableTally

_ITEMS_PER_TASK, _MOST_ITEMS_PER_TASK = 8, 512
_IMAGES_PER_TASK = 64  # where their pixels come back
_TRIAL_SIZE = (112, 112)
_TASKS_PER_WORKER = 4  # below this, starting a process costs more than it saves

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_workers(setting: int | None) -> int:
    """What ``data.num_workers`` means for a command that has the machine to itself."""
    return available_cores() if setting is None else setting


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, label: str
) -> list[Result]:
    """``work`` on each image, in order and with progress. It must be picklable, and return its failures."""
    return [
        result
        for done in in_tasks(functools.partial(_on_each, work), items, workers, label)
        for result in done
    ]


def faults_in(files: ImageFiles, workers: int) -> Iterator[tuple[int, str]]:
    """Decode every image, and give the index of each that fails, and why. Nothing is kept of the others."""
    for faults in in_tasks(functools.partial(_faults_among, files), range(len(files)), workers, "Decoding"):
        yield from faults


class _Decoded(NamedTuple):
    indices: list[int]
    pixels: list[np.ndarray]
    failures: dict[str, str]


@dataclass(frozen=True)
class _DecodeTask:
    """Decodes a range of files. Arrays go back through a pipe, as containers have little shared memory."""

    files: ImageFiles
    size: tuple[int, int]
    fit: Fit

    def __call__(self, indices: list[int]) -> _Decoded:
        decoded = _Decoded([], [], {})
        self.files.prefetch(indices)
        for index in indices:
            try:
                decoded.pixels.append(self.files.read(index, self.size, self.fit))
                decoded.indices.append(index)
            except UnreadableImageError as error:
                decoded.failures[self.files.path(index)] = str(error)
        return decoded


def decode_all(
    files: ImageFiles, size: tuple[int, int], fit: Fit, tally: UnreadableTally, workers: int
) -> Iterator[tuple[int, np.ndarray]]:
    """The index and the pixels ``[H, W, 3]`` of each readable file, in order. The others go to ``tally``."""
    task, everything = _DecodeTask(files, size, fit), range(len(files))
    for indices, pixels, failures in in_tasks(task, everything, workers, "Decoding", _IMAGES_PER_TASK):
        tally.add(failures)
        yield from zip(indices, pixels, strict=True)


def in_tasks(
    task: Callable[[list[Item]], Result],
    items: Sequence[Item],
    workers: int,
    label: str,
    size: int | None = None,
) -> Iterator[Result]:
    """``task`` on runs of ``size`` items, in order. Only a few runs are done ahead of the caller."""
    workers = min(workers, available_cores(), len(items) // ((size or _ITEMS_PER_TASK) * _TASKS_PER_WORKER))
    size = size or min(max(_ITEMS_PER_TASK, len(items) // 4096), _MOST_ITEMS_PER_TASK)
    tasks: DataLoader[Item] = DataLoader(
        items,  # type: ignore[arg-type]
        batch_size=size,
        collate_fn=task,
        num_workers=workers if workers > 1 else 0,
        generator=torch.Generator(),  # leaves the global random state alone
    )
    with tqdm(total=len(items), desc=label, unit="image", delay=0.5, leave=False) as progress:
        for done in tasks:
            yield done
            progress.update(min(size, len(items) - progress.n))


def _on_each(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    return [work(item) for item in items]


def _faults_among(files: ImageFiles, indices: list[int]) -> list[tuple[int, str]]:
    faults = []
    files.prefetch(indices)
    for index in indices:
        try:
            files.read(index, _TRIAL_SIZE, "stretch")
        except UnreadableImageError as error:
            faults.append((index, str(error)))
    return faults
