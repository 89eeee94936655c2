"""Add up the programs' sums in the launch that makes them, where a second launch would cost more than both.

Each program stores its sum and counts itself in. The last to arrive adds them all in a fixed order, so the
bits repeat, and clears the count for the next launch.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_PROGRAMS = 8192  # beyond so many, the GPU is the limit and not the host
_ARRIVED, _BLOCK = tl.constexpr(MAX_PROGRAMS), tl.constexpr(1024)  # the count's place, after the sums


@triton.jit
def add_up(value, sums, total):
    """Store this program's ``value`` among the ``sums``. Theirs goes to ``total``, unless that is None."""
    tl.store(sums + tl.program_id(0), value)
    if total is not None:
        programs = tl.num_programs(0)
        tl.debug_barrier()
        if tl.atomic_add(sums + _ARRIVED, 1.0, sem="acq_rel") == programs - 1:
            parts = tl.zeros((_BLOCK,), tl.float32)
            for start in range(0, programs, _BLOCK):
                index = start + tl.arange(0, _BLOCK)
                parts += tl.load(sums + index, index < programs, 0, volatile=True)
            tl.store(total, tl.sum(parts, 0))
            tl.store(sums + _ARRIVED, 0.0)


def buffers(like: Tensor, programs: int, is_recorded: bool) -> tuple[Tensor, Tensor | None]:
    """Give :func:`add_up`'s ``sums`` and ``total``. Without a total, the caller adds the sums.

    The launches of one stream never overlap, so they share their sums. A graph may be replayed on any stream,
    so a launch that ``is_recorded`` in one gets its own.
    """
    if not 0 < programs <= MAX_PROGRAMS:
        return like.new_empty(programs, dtype=torch.float32), None
    if is_recorded:
        sums = _cleared(like.device)
    else:
        stream = triton.runtime.driver.active.get_current_stream(like.get_device()) if like.is_cuda else 0
        sums = _of_stream(like.device, stream)
    return sums, sums.new_empty(())


def _cleared(device: torch.device) -> Tensor:
    return torch.zeros(MAX_PROGRAMS + 1, dtype=torch.float32, device=device)


@functools.lru_cache(maxsize=256)
def _of_stream(device: torch.device, stream: int) -> Tensor:
    return _cleared(device)
