"""One validation's results, beside what chance would give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from PIL.Image import Image
from scipy.special import betainc

from .overlays import Overlay

TRAIN_SET = "train_set"  # starts the names of metrics on what the model was trained on


@dataclass(frozen=True)
class Chance:
    """The ``level``, from 0 to 1, that a model blind to the images reaches on so many ``samples``."""

    level: float
    samples: int

    def beside(self, value: float) -> str:
        """``0.9100 (chance 0.2500)``, or ``0.2600 (no better than chance, 0.2500)``.

        To be better, ``value`` must be further above the level than luck would put it one time in twenty.
        """
        right = value * self.samples
        is_better = value > self.level and betainc(right, self.samples - right + 1, self.level) < 0.05
        verdict = "chance" if is_better else "no better than chance,"
        level = f"{self.level:.0e}" if 0 < self.level < 1e-4 else f"{self.level:.4f}"
        return f"{value:.4f} ({verdict} {level})"


@dataclass
class Report:
    """One validation's results.

    Attributes:
        metrics: Names without the ``val/`` prefix, which all get but those in ``train_set/``. What could
            not be measured is left out.
        lines: The same in words, with the reason for anything left out.
        plots: Drawn on demand, since most validations need none.
        tables: Rows that share their keys. None stands for what could not be measured.
        chance: For the headline ``metrics``, what guessing would score.
        overlays: Images with boxes for wandb, made on demand.
        is_finite: Whether the model's outputs were.
    """

    metrics: dict[str, float] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    plots: dict[str, Callable[[], Image]] = field(default_factory=dict)
    tables: dict[str, list[dict[str, str | float | None]]] = field(default_factory=dict)
    chance: dict[str, Chance] = field(default_factory=dict, kw_only=True)
    overlays: dict[str, Callable[[], Sequence[Overlay]]] = field(default_factory=dict, kw_only=True)
    is_finite: bool = field(default=True, kw_only=True)

    @classmethod
    def not_finite(cls, outputs: str) -> Self:
        """In place of metrics, for a model whose ``outputs``, such as "scores", are not all finite."""
        line = f"Nothing was scored, as some {outputs} are not finite. Lower optimizer.lr."
        return cls(lines=[line], is_finite=False)

    def prefixed_metrics(self) -> dict[str, float]:
        """The ``metrics`` under the names that they are logged by."""
        return {
            name if name.startswith(f"{TRAIN_SET}/") else f"val/{name}": value
            for name, value in self.metrics.items()
        }

    def beside_chance(self, name: str) -> str:
        """One of ``metrics`` as it is to stand in ``lines``."""
        return self.chance[name].beside(self.metrics[name])

    def include(self, other: "Report", name: str = "") -> None:
        """Add another set's results, under its ``name`` if it has one."""
        folder, start = (f"{name}/", f"{name}_") if name else ("", "")
        title = "Training set, which says nothing of new data" if name == TRAIN_SET else name
        self.metrics |= {folder + key: value for key, value in other.metrics.items()}
        self.chance |= {folder + key: chance for key, chance in other.chance.items()}
        self.plots |= {start + key: draw for key, draw in other.plots.items()}
        self.tables |= {start + key: rows for key, rows in other.tables.items()}
        self.lines += [f"{title}:", *(f"  {line}" for line in other.lines)] if name else other.lines
