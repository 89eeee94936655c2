"""Time one contender: its first call, and then rounds of back-to-back calls."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Step = Callable[[], object]
Figures = dict[str, Any]  # fields of a ``results.Row``

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
_MOST_ROUNDS, _FEWEST_ROUNDS = 7, 3


def settled_clock() -> float:
    """The time in seconds, once the device has done all that it was given."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_peak() -> None:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float | None:
    return torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None


def _seconds_a_call(step: Step, calls: int) -> float:
    start = settled_clock()
    for _ in range(calls):
        step()
    return (settled_clock() - start) / calls


def measure(step: Step, budget: float) -> Figures:
    """The median over rounds that fill about ``budget`` seconds, host time included."""
    first = _seconds_a_call(step, 1)
    step()  # an optimizer's second step has momentum, and may compile again
    a_round, calls = budget / _MOST_ROUNDS, 1
    while (seconds := _seconds_a_call(step, calls)) * calls < a_round / 2:  # this is also the warm-up
        calls *= 2
    calls = max(1, round(a_round / seconds))
    rounds = min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, round(budget / seconds)))
    reset_peak()
    median = statistics.median(_seconds_a_call(step, calls) for _ in range(rounds))
    return {"ms": 1000 * median, "peak_gib": peak_gib(), "first_call_s": first}
