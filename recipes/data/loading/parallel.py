"""The one loop that runs a function over many images, in parallel and with a progress bar."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from fulgurite.data.images.decode import UnreadableImageError

from ..sources.files import ImageFiles

_MIN_CHUNK, _MAX_CHUNK = 8, 512
_CHUNKS_PER_WORKER = 4  # below this, starting a process costs more than it saves
_TRIAL_SIZE = (112, 112)

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_workers(setting: int | None) -> int:
    """What ``data.num_workers`` means for a command that has the machine to itself."""
    return available_cores() if setting is None else setting


def map_images(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int,
    label: str,
    *,
    prefetch: Callable[[list[Item]], None] | None = None,
    chunk_size: int | None = None,
    threads: bool = False,
) -> Generator[Result | UnreadableImageError]:
    """Yield ``work(item)`` for each item in order, or the ``UnreadableImageError`` that it raised.

    Args:
        work: Picklable. It should return arrays rather than tensors, which would need shared memory.
        label: Of the progress bar.
        prefetch: Is told each chunk of items before the work on it.
        chunk_size: Items that a process takes at once. Only a few chunks are done ahead of the caller.
        threads: Use threads, for slow work that releases the interpreter's lock. They start at once, are
            safe after CUDA has started, and do not outlive a killed run.
    """
    task = partial(_map_chunk, work, prefetch)
    chunks = _in_threads(task, items, workers) if threads else _in_processes(task, items, workers, chunk_size)
    progress = tqdm(total=len(items), desc=label, unit="image", smoothing=0.05, delay=0.5, leave=False)
    with closing(chunks), progress:
        for results in chunks:
            progress.update(len(results))
            yield from results


def find_unreadable(files: ImageFiles, workers: int) -> Iterator[tuple[int, str]]:
    """Decode every image, and yield the index of each that fails, with the reason."""
    trial = partial(_try_decoding, files)
    errors = map_images(trial, range(len(files)), workers, "Decoding", prefetch=files.prefetch)
    return ((index, str(error)) for index, error in enumerate(errors) if error)


def _try_decoding(files: ImageFiles, index: int) -> None:
    files.read(index, _TRIAL_SIZE, "stretch")


def _map_chunk(work: Callable[[Item], Any], prefetch: Any, items: list[Item]) -> list[Any]:
    if prefetch:
        prefetch(items)
    results = []
    for item in items:
        try:
            results.append(work(item))
        except UnreadableImageError as error:
            results.append(UnreadableImageError(str(error)))  # without the frames, which hold the image
    return results


def _in_processes(task: Any, items: Any, workers: int, chunk_size: int | None) -> Generator[list[Any]]:
    workers = min(workers, available_cores(), len(items) // ((chunk_size or _MIN_CHUNK) * _CHUNKS_PER_WORKER))
    yield from DataLoader(
        items,
        batch_size=chunk_size or min(max(_MIN_CHUNK, len(items) // 4096), _MAX_CHUNK),
        collate_fn=task,
        num_workers=workers if workers > 1 else 0,
        generator=torch.Generator(),  # leaves the global random state alone
    )


def _in_threads(task: Any, items: Any, workers: int) -> Generator[list[Any]]:
    with warnings.catch_warnings():  # decoding changes the filters, which threads restore out of turn
        pool = ThreadPoolExecutor(max(1, workers))
        try:
            yield from pool.map(task, ([item] for item in items))
        finally:
            pool.shutdown(cancel_futures=True)
