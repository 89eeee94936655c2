"""What all benchmark scripts share: their options, and running contenders so that none can spoil the rest."""

import argparse
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
from results import Results, Row, three_digits
from tables import table
from timing import ON_GPU, Measurement, Step, measure, reset_peak

from fulgurite.recipes.data.loading.parallel import available_cores

_BUDGET, _TOY_BUDGET = 0.3, 0.01  # seconds of timing for each contender


def shared_options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that it runs; needs no GPU")
    parser.add_argument("--skip", nargs="*", default=[], help="leave out contenders that hold these words")
    parser.add_argument("--json", type=Path, help="also save the results here, row by row")
    parser.add_argument("--wait", action="store_true", help=argparse.SUPPRESS)  # see bench.py
    return parser


def parse_options(parser: argparse.ArgumentParser, **toy_defaults: object) -> argparse.Namespace:
    """Under ``--toy``, the options that were not typed take ``toy_defaults``."""
    if parser.parse_args().toy:
        parser.set_defaults(**toy_defaults)
    return parser.parse_args()


@dataclass
class Benchmark:
    options: argparse.Namespace
    results: Results

    def compare(self, work: str, contenders: Mapping[str, Callable[[], Step]]) -> None:
        """Build, time and free each contender in turn."""
        budget = _TOY_BUDGET if self.options.toy else _BUDGET
        for name, build in contenders.items():
            self.add_row(work, name, lambda: measure(build(), budget))  # noqa: B023, as it is called at once

    def add_row(self, work: str, contender: str, run: Callable[[], Measurement]) -> None:
        """Add the row that ``run`` measures, or else its error."""
        if any(word in contender for word in self.options.skip):
            return
        try:
            _reset()
            measurement = run()
            outcome = f"{three_digits(measurement['ms'])} ms, first call {measurement['first_call_s']:.1f} s"
        except Exception as error:
            traceback.print_exc()
            measurement = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            outcome = f"FAILED with {measurement['error']}"
        print(f"{work}: {contender}: {outcome}", flush=True)
        self.results.rows.append(Row(work, contender, **measurement))
        self.save()

    def save(self) -> None:
        if self.options.json:
            self.results.save(self.options.json)


def _reset() -> None:
    torch.compiler.reset()
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
    reset_peak()


def _versions(packages: Sequence[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@contextmanager
def open_benchmark(
    options: argparse.Namespace, peers: Sequence[str] = (), *, needs_gpu: bool = True
) -> Iterator[Benchmark]:
    """Ends by printing the table, and exits with an error if a contender failed.

    Args:
        options: Those of ``shared_options``.
        peers: Packages whose versions are recorded beside torch's and Triton's.
        needs_gpu: False lets the full sizes run on a CPU, though not be saved.
    """
    if options.wait:
        print("ready", flush=True)
        if not sys.stdin.readline():
            sys.exit("The run was called off.")
    if not (ON_GPU or options.toy) and (needs_gpu or options.json):
        sys.exit("torch finds no CUDA GPU. Add --toy to try the benchmark on a CPU.")
    if options.toy:
        torch.compiler.set_stance("default", force_backend="aot_eager")  # traces, but generates no code
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    results = Results(device, available_cores(), _versions(["torch", "triton", *peers]), options.toy)
    benchmark = Benchmark(options, results)
    yield benchmark
    results.finished = True
    benchmark.save()
    if not options.wait:
        print(f"\n{table(results)}")
    if any(row.error for row in results.rows):
        sys.exit(1)
