"""Turn results into Markdown tables, and put those between a page's marker comments."""

from collections.abc import Callable, Mapping

from results import Results, Row, three_digits

CHARTED = {  # with the text that stands for each chart
    "augment": "Augmentation",
    "head": "Margin head",
    "small_ops": "SVM, smooth L1 and CSCM",
    "step": "Face step",
}


def _cell(value: float | None, spell: Callable[[float], str] = three_digits) -> str:
    return "" if value is None else spell(value)


def _speedup(row: Row, baseline_ms: float | None) -> str:
    return f"{three_digits(baseline_ms / row.ms)}×" if baseline_ms and row.ms else ""


def _cells(row: Row, rows: list[Row]) -> dict[str, str]:
    """``rows`` are all rows of the same work, in order."""
    best_peer = min((other.ms for other in rows if other.ms and not other.is_ours), default=None)
    return {
        "Work": row.work if row is rows[0] else "",
        "Contender": f"**{row.contender}**" if row.is_ours else row.contender,
        "ms": "failed" if row.error else _cell(row.ms),
        "Images a second": f"{1000 * row.images / row.ms:,.0f}" if row.images and row.ms else "",
        "Against the first": "" if row is rows[0] else _speedup(row, rows[0].ms),
        "Against the best peer": _speedup(row, best_peer) if row.is_ours and len(rows) > 2 else "",
        "CPU ms an image, main": _cell(row.main_cpu_ms),
        "CPU ms an image, workers": _cell(row.worker_cpu_ms),
        "Same top class": _cell(row.agreement, "{:.1%}".format),
        "Peak GiB": _cell(row.peak_gib, "{:.2f}".format),
        "First call, s": _cell(row.first_call_s, "{:.2f}".format),
    }


def table(results: Results) -> str:
    """The rows without the columns that none of them fills, and a line on the machine."""
    rows = [_cells(row, group) for group in results.by_work().values() for row in group]
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    rule = ["---" if column in ("Work", "Contender") else "--:" for column in columns]
    lines = [columns, rule, *([row[column] for column in columns] for row in rows)] if rows else []
    versions = "".join(f", {name} {version}" for name, version in results.versions.items())
    notes = [f"{results.device}, {results.cores} CPU cores{versions}."]
    if results.toy:
        notes.append("These are toy sizes, whose times mean nothing.")
    if not results.finished:
        notes.append("The run ended early.")
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", " ".join(notes)])


def with_tables(page: str, measured: Mapping[str, Results]) -> str:
    """Rewrite what stands between ``<!-- NAME -->`` and ``<!-- /NAME -->`` for each benchmark given."""
    for name, results in measured.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = page.partition(start)
        _, found, after = rest.partition(end)
        if not found:
            raise ValueError(f"The page has no place for {name}. Add the lines {start} and {end}.")
        chart = [f"![{CHARTED[name]}, in ms](benchmarks/{name}.svg)"] if name in CHARTED else []
        page = before + "\n\n".join([start, *chart, table(results), end]) + after
    return page
