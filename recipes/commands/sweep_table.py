"""The table that compares a sweep's runs."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from ..system.output_folder import METRICS, atomic_write, writable
from ..system.spreadsheet import Cell, to_csv
from .sweep_job import Record

TABLE = "sweep.csv"


def report(records: Sequence[Record], root: Path, headline: Sequence[str], count: int | None) -> None:
    """Save the table in the sweep's folder, and print it. ``count`` is how many jobs were planned."""
    values = [_values(record) for record in records]
    keys = dict.fromkeys(key for each in values for key in each)
    swept = [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]
    monitors = list(dict.fromkeys(record.monitor for record in records if record.monitor))
    metrics = [_metrics(record) for record in records]
    names = [
        name
        for name in dict.fromkeys([*monitors, *headline, "train/loss"])
        if any(name in each for each in metrics)
    ]
    best = _best(records) if len(monitors) == 1 else None
    columns = ["job", *swept, *names, "best", "status", "folder"]
    rows: list[list[Cell]] = [
        [
            record.number,
            *map(typed.get, swept),
            *map(measured.get, names),
            "*" * (record is best),
            record.status,
            record.folder,
        ]
        for record, typed, measured in zip(records, values, metrics, strict=True)
    ]
    with writable(root), atomic_write(root / TABLE) as file:
        file.write(to_csv(columns, rows))
    shown = [
        [_text(cell, column in names) for column, cell in zip(columns, row, strict=True)] for row in rows
    ]
    lines = _aligned([columns, *shown])
    if count and count > len(records):
        lines.append(f"Not started: {count - len(records)} of {count}")
    with suppress(OSError):  # Ctrl-C also ends a ``tee`` that reads the output
        print("\nJobs", *lines, f"Table in {root / TABLE}", sep="\n  ", flush=True)


def _values(record: Record) -> dict[str, Cell]:
    """The job's overrides: numbers as numbers, and anything else as text without Hydra's quotes."""
    values: dict[str, Cell] = {}
    for override in OverridesParser.create().parse_overrides(record.overrides):
        value = override.value()
        if isinstance(value, bool) or value is None:
            value = json.dumps(value)
        values[override.key_or_group] = (
            value if isinstance(value, str | int | float) else override.get_value_element_as_str()
        )
    return values


def _metrics(record: Record) -> dict[str, float]:
    """The run's last metrics, with its best value of the one that it monitors."""
    try:
        last = json.loads(Path(record.folder, METRICS).read_bytes())
    except (OSError, ValueError):
        last = {}
    return last if record.score is None else last | {record.monitor: record.score}


def _best(records: Sequence[Record]) -> Record | None:
    scored = [record for record in records if record.status == "done" and record.score is not None]
    return max(
        scored, key=lambda record: (record.score or 0) * (1 if record.mode == "max" else -1), default=None
    )


def _text(cell: Cell, is_metric: bool) -> str:
    return "" if cell is None else f"{cell:.4f}" if is_metric else str(cell)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
