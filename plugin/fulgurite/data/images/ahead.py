"""Decode chunks in threads, ahead of their use, within a budget of the GPU's memory."""

import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .chunks import Chunk
from .gpu import DeviceResources, GpuDecoder

DEVICE_TYPE = "cuda"
AHEAD_BYTES = 2**30  # and at most a sixteenth of the GPU's memory
THREADS = 2  # more only contend for the GIL and the driver

# By process too. A forked child has none of its parent's threads, and must not free its GPU memory.
_pools: dict[tuple[int, torch.device], "DecoderPool"] = {}
_locks: dict[int, threading.Lock] = {}


class Job:
    """A chunk to be decoded once. Its batch holds it, so dropping the batch frees it."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.size = chunk, int(chunk.decoded_starts[-1])
        self.decoded: Future[Tensor] | None = None


class DecoderPool:
    """The decoding threads of one GPU. At exit, Python lets them finish what they were given."""

    def __init__(self, device: torch.device) -> None:
        memory = torch.cuda.get_device_properties(device).total_memory
        self._device, self._budget = device, min(AHEAD_BYTES, memory // 16)
        self._executor = ThreadPoolExecutor(THREADS, thread_name_prefix="fulgurite-decode")
        self._idle: queue.SimpleQueue[GpuDecoder] = queue.SimpleQueue()
        shared = DeviceResources(device)
        for _ in range(THREADS):
            self._idle.put(GpuDecoder(shared))
        self._lock = threading.Lock()
        self._waiting: deque[weakref.ref[Job]] = deque()
        self._started: weakref.WeakSet[Job] = weakref.WeakSet()  # and not yet used

    def add(self, chunks: Iterable[Chunk]) -> deque[Job]:
        """Give the chunks' jobs, which start in order as the budget allows."""
        jobs = deque(map(Job, chunks))
        with self._lock:
            self._waiting.extend(map(weakref.ref, jobs))
            self._fill_budget()
        return jobs

    def take(self, jobs: deque[Job]) -> list[Tensor]:
        """Remove the first job, and give its images for use on the current stream.

        It and the next start whatever the budget, which batches that nobody will use may be holding.
        """
        job = jobs.popleft()
        with self._lock:
            decoded = self._start(job)
            if jobs:
                self._start(jobs[0])
            self._started.discard(job)
            self._fill_budget()
        pixels = decoded.result()
        pixels.record_stream(torch.cuda.current_stream(self._device))
        return job.chunk.images(pixels)

    @contextmanager
    def paused(self) -> Iterator[None]:
        decoders: list[GpuDecoder] = []
        try:
            while len(decoders) < THREADS:
                decoders.append(self._idle.get())
            yield
        finally:
            for decoder in decoders:
                self._idle.put(decoder)

    def _start(self, job: Job) -> Future[Tensor]:
        if job.decoded is None:
            job.decoded = self._executor.submit(self._decode, job.chunk)
            self._started.add(job)
        return job.decoded

    def _fill_budget(self) -> None:
        while self._waiting:
            if (job := self._waiting[0]()) and job.decoded is None:
                if job.size + sum(other.size for other in self._started) > self._budget:
                    return
                self._start(job)
            self._waiting.popleft()

    def _decode(self, chunk: Chunk) -> Tensor:
        torch.cuda.set_device(self._device)  # or this thread would make a context on the first GPU
        decoder = self._idle.get()
        try:
            return decoder.decode(chunk)
        finally:
            self._idle.put(decoder)


def pool_for(device: torch.device) -> DecoderPool | None:
    """This process's pool, if the device is a GPU."""
    if device.type != DEVICE_TYPE:
        return None
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if (key := (os.getpid(), device)) not in _pools:
            _pools[key] = DecoderPool(device)
        return _pools[key]


@contextmanager
def decoding_paused() -> Iterator[None]:
    """Wait for the chunks under way, and start no other. nvJPEG could break a CUDA graph's capture."""
    with ExitStack() as stack:
        for (process, _), pool in list(_pools.items()):
            if process == os.getpid():
                stack.enter_context(pool.paused())
        yield
