"""The ROC curve and the histogram of verification scores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from PIL.Image import Image
from torch import Tensor

from ..tracking.plots import chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS, _SHOWN_BINS = 4000, 80


@dataclass(frozen=True)
class ScoreHistogram:
    """How many pairs of each kind fall in each of 4,000 equal bins of the cosine, ``low`` to ``high``."""

    same: np.ndarray
    different: np.ndarray
    low: float
    high: float

    @classmethod
    def of(cls, scores: Tensor, same: Tensor) -> Self:
        """Count the scores in bins that span just them, since they may crowd together."""
        low, high = map(float, scores.aminmax())
        if low == high:
            low, high = -1.0, 1.0
        bins = ((scores - low) * (_BINS / (high - low))).int().clamp_(0, _BINS - 1)
        of_same, of_different = (bins[kind].bincount(minlength=_BINS).cpu().numpy() for kind in (same, ~same))
        return cls(of_same, of_different, low, high)

    def rates(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and the true accept rate, as the threshold falls bin by bin."""
        far, tar = (count[::-1].cumsum() / count.sum() for count in (self.different, self.same))
        return far, tar


def format_cosine(cosine: float) -> str:
    """Format with three digits of its distance from 1, which is what tells close thresholds apart."""
    decimals = 2 - math.floor(math.log10(max(1 - cosine, 1e-6)))
    return f"{cosine:.{max(3, decimals)}f}"


def roc_curve(counts: Mapping[str, ScoreHistogram]) -> Image:
    def draw(axes: "Axes") -> None:
        for name, count in counts.items():
            far, tar = count.rates()
            axes.step(far[far > 0], tar[far > 0], where="post", label=name)
        axes.set(xscale="log", ylim=(0, 1.02), xlabel="False accept rate", ylabel="True accept rate")
        axes.legend(loc="lower right")

    return chart(draw)


def histogram(name: str, counts: ScoreHistogram, threshold: float | None) -> Image:
    def draw(axes: "Axes") -> None:
        edges = np.linspace(counts.low, counts.high, _SHOWN_BINS + 1)
        for kind, count in (("different", counts.different), ("same", counts.same)):
            shares = count.reshape(_SHOWN_BINS, -1).sum(1) / count.sum()
            axes.stairs(shares, edges, fill=True, alpha=0.6, label=f"{kind} ({count.sum():,})")
        if threshold is not None:
            label = f"pair list's threshold (cosine {format_cosine(threshold)})"
            axes.axvline(threshold, color="black", linestyle="--", label=label)
        axes.set(xlabel=f"Cosine similarity, {name}", ylabel="Share of each kind")
        axes.legend()

    return chart(draw)
