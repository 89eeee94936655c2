"""Time contenders one after another on the GPU, and print them as a Markdown table."""

import gc
import statistics
from collections.abc import Callable

import torch

Step = Callable[[], object]


def measure(step: Step, calls: int, rounds: int = 7) -> tuple[float, float]:
    """Give the median milliseconds of back-to-back calls, host time included, and the peak GiB."""
    for _ in range(5):
        step()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(rounds):
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        torch.cuda.synchronize()
        marks[0].record()
        for _ in range(calls):
            step()
        marks[1].record()
        marks[1].synchronize()
        times.append(marks[0].elapsed_time(marks[1]) / calls)
    return statistics.median(times), torch.cuda.max_memory_allocated() / 2**30


def print_header() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Work | Contender | ms | Peak GiB | Fulgurite's speed-up |\n|---|---|---|---|---|")


def compare(work: str, contenders: dict[str, Callable[[], Step]], calls: int) -> None:
    """Build, time and free each contender in turn. The last one is ours."""
    results = {}
    for name, build in contenders.items():
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        results[name] = measure(build(), calls)
    ours = list(results.values())[-1][0]
    for name, (milliseconds, peak) in results.items():
        print(
            f"| {work} | {name} | {milliseconds:.3f} | {peak:.2f} | {milliseconds / ours:.2f}× |", flush=True
        )
