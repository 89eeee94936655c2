"""Time one contender: its first call, and then rounds of back-to-back calls."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Step = Callable[[], object]
Measurement = dict[str, Any]  # fields of a ``results.Row``

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
_MAX_ROUNDS, _MIN_ROUNDS = 7, 3


def synchronized_clock() -> float:
    """The time in seconds, once the device has done all that it was given."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_peak() -> None:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float | None:
    return torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None


def _seconds_per_call(step: Step, calls: int) -> float:
    start = synchronized_clock()
    for _ in range(calls):
        step()
    return (synchronized_clock() - start) / calls


def measure(step: Step, budget: float) -> Measurement:
    """The median over rounds that fill about ``budget`` seconds, host time included."""
    first = _seconds_per_call(step, 1)
    step()  # an optimizer's second step has momentum, and may compile again
    a_round, calls = budget / _MAX_ROUNDS, 1
    while (seconds := _seconds_per_call(step, calls)) * calls < a_round / 2:  # this is also the warm-up
        calls *= 2
    calls = max(1, round(a_round / seconds))
    rounds = min(_MAX_ROUNDS, max(_MIN_ROUNDS, round(budget / seconds)))
    reset_peak()
    median = statistics.median(_seconds_per_call(step, calls) for _ in range(rounds))
    return {"ms": 1000 * median, "peak_gib": peak_gib(), "first_call_s": first}
