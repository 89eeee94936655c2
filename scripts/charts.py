"""Draw results as SVG bar charts. The same data and matplotlib give the same bytes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Results, Row, three_digits
from tables import CHARTED

OURS, PEER, INK, FAINT = "#e8590c", "#b6bcc4", "#1f2328", "#59636e"
_STYLE = {
    "svg.hashsalt": "fulgurite",  # in place of random ids
    "font.size": 9,
    "text.color": INK,
    "figure.constrained_layout.w_pad": 0.14,
    "figure.constrained_layout.h_pad": 0.1,
}
_WIDTH, _BAR, _TITLE, _FOOT = 10.0, 0.23, 0.5, 0.4  # inches


class Panel(NamedTuple):
    title: str
    rows: list[Row]


def _draw_bars(axes: Axes, panel: Panel, slots: int, *, names_above: bool) -> None:
    """Each panel has its own scale from zero, so the bars carry their values and there is no axis."""
    longest = max(row.ms or 0 for row in panel.rows) or 1
    for place, row in enumerate(panel.rows):
        weight = "bold" if row.is_ours else "normal"
        font: dict[str, Any] = {"fontweight": weight, "textcoords": "offset points"}
        axes.barh(place, row.ms or 0, 0.36 if names_above else 0.72, color=OURS if row.is_ours else PEER)
        value = "failed" if row.ms is None else f"{three_digits(row.ms)} ms"
        axes.annotate(value, (row.ms or 0, place), (4, 0), va="center_baseline", **font)
        if names_above:
            axes.annotate(row.contender, (0, place - 0.18), (0, 3), **font)
        else:
            axes.annotate(row.contender, (0, place), (-6, 0), ha="right", va="center_baseline", **font)
    axes.set(xlim=(0, 1.35 * longest), ylim=(slots - 0.5, -0.8 if names_above else -0.5))
    axes.set_title(panel.title, loc="left", fontsize=9.5, fontweight="bold")
    axes.set_axis_off()


def _figure(
    panels: Sequence[Panel], columns: int, devices: Sequence[str], *, names_above: bool = False
) -> Figure:
    lines = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    slots = [max(len(panel.rows) for panel in line) for line in lines]
    height = (1.7 if names_above else 1) * _BAR * sum(slots) + _TITLE * len(lines) + _FOOT
    figure = Figure((_WIDTH, height), facecolor="white", layout="constrained")
    grid = figure.add_gridspec(max(1, len(lines)), columns, height_ratios=slots or None)
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(number, columns)])
        _draw_bars(axes, panel, slots[number // columns], names_above=names_above)
    note = f"{' and '.join(dict.fromkeys(devices))}. Shorter is faster; each panel has its own scale."
    figure.supxlabel(note, fontsize=8, color=FAINT)
    return figure


def chart(results: Results) -> Figure:
    """A panel for each piece of work."""
    panels = [Panel(*work) for work in results.by_work().items()]
    return _figure(panels, min(2, math.ceil(len(panels) / 2)) or 1, [results.device])


def overview(measured: Mapping[str, Results]) -> Figure | None:
    """The first augmentation, the largest head that peers ran and the first face step, side by side."""
    panels, devices = [], []
    for name, place in (("augment", 0), ("head", -1), ("step", 0)):
        works = measured[name].by_work() if name in measured else {}
        if contested := [work for work, rows in works.items() if not all(row.is_ours for row in rows)]:
            panels.append(Panel(f"{CHARTED[name]}\n{contested[place]}", works[contested[place]]))
            devices.append(measured[name].device)
    return _figure(panels, len(panels), devices, names_above=True) if panels else None


def draw(measured: Mapping[str, Results], folder: Path) -> None:
    """Write ``NAME.svg`` for each benchmark that has a chart, and ``overview.svg``."""
    with style.context(["default", _STYLE]):
        figures = {name: chart(results) for name, results in measured.items() if name in CHARTED}
        for name, figure in {**figures, "overview": overview(measured)}.items():
            if figure:
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
