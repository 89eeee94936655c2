"""Run the benchmarks, then redraw their charts and rewrite the tables of docs/benchmarks.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from results import BENCHMARKS, load, load_all
from tables import table, with_tables

SCRIPTS = Path(__file__).resolve().parent
DOCS = SCRIPTS.parent / "docs"
DATA, PAGE = DOCS / "benchmarks", DOCS / "benchmarks.md"


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--data", type=Path, metavar="DIR", help="keep all files here, and leave docs/ alone")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--draw", action="store_true", help="only redraw from the saved data; needs no GPU")
    only.add_argument("--no-draw", action="store_true", help="only measure; needs no matplotlib")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, to see that all runs")
    parser.add_argument("--all", action="store_true", help="add the face step's rows that compile for long")
    parser.add_argument("--skip", nargs="*", default=[], help="leave out contenders that hold these words")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}.")
    if options.toy and options.data and options.data.resolve().is_relative_to(DOCS):
        parser.error(f"--toy never writes into {DOCS}. Give --data another folder, or leave it out.")
    options.names = list(dict.fromkeys(options.names or BENCHMARKS))
    return options


def start(name: str, options: argparse.Namespace, data: Path, caches: Path) -> subprocess.Popen[str]:
    """Start a benchmark's process, which says a line once it has imported and then waits for one."""
    command = [sys.executable, str(SCRIPTS / f"bench_{name}.py"), "--wait", f"--json={data / name}.json"]
    command += ["--toy"] * options.toy + ["--all"] * (options.all and name == "step")
    environment = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        **({"CUDA_VISIBLE_DEVICES": ""} if options.toy else {}),
    }
    return subprocess.Popen(
        [*command, "--skip", *options.skip],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def finish(process: subprocess.Popen[str], path: Path) -> list[str]:
    """Let a waiting benchmark run, and say what went wrong in it."""
    assert process.stdin and process.stdout
    earlier = _stamp(path)
    with suppress(BrokenPipeError), process.stdin:  # it may have failed to import
        process.stdin.write("go\n")
    for line in process.stdout:
        print(line, end="", flush=True)
    status = process.wait()
    if _stamp(path) == earlier:
        return [f"it ended with status {status} and measured nothing"]
    results = load(path)
    faults = [f"{row.work}: {row.contender}: {row.error}" for row in results.rows if row.error]
    if not results.finished or (status and not faults):
        faults.append(f"it ended with status {status} after {len(results.rows)} rows")
    return faults


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def run(options: argparse.Namespace, data: Path, scratch: Path) -> list[str]:
    """Give the failures. The processes import side by side, which saves time, and then measure in turn."""
    failures = []
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(start(name, options, data, scratch / name)) for name in options.names
        }
        for process in processes.values():
            assert process.stdout
            process.stdout.readline()
        for name, process in processes.items():
            print(f"== {name}", flush=True)
            started = time.perf_counter()
            failures += [f"{name}: {fault}" for fault in finish(process, data / f"{name}.json")]
            print(f"== {name} took {time.perf_counter() - started:.0f} s\n", flush=True)
    return failures


def redraw(data: Path) -> None:
    """Charts go beside the data. So do the tables, unless the data is that of the docs."""
    from charts import draw  # brings matplotlib, which measuring does without

    if not (measured := load_all(data)):
        raise ValueError(f"There are no results in {data}. Measure some with `make bench`.")
    draw(measured, data)
    if data == DATA:
        page, text = PAGE, with_tables(PAGE.read_text(encoding="utf-8"), measured)
    else:
        sections = (f"## {name}\n\n{table(results)}\n" for name, results in measured.items())
        page, text = data / "tables.md", "\n".join(sections)
    page.write_text(text, encoding="utf-8")
    print(f"Drew the charts in {data} and wrote the tables of {page}.")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        data = (options.data or (scratch if options.toy else DATA)).resolve()
        failures = [] if options.draw else run(options, data, scratch)
        if not options.no_draw:
            try:
                redraw(data)
            except ValueError as error:
                failures.append(str(error))
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
