"""The cosine threshold that a model's files state: the strictest down to a false accept rate of 1e-3."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_RATES = {"1e-1": 1e-1, "1e-2": 1e-2, "1e-3": 1e-3}


def exported_threshold(thresholds: Any) -> float | None:
    """Of ``thresholds`` in ``export``'s JSON. The generated faces say nothing of real ones."""
    with suppress(AttributeError, KeyError, TypeError):
        for name, entry in thresholds.items():
            if name != "built-in" and "best_accuracy" in entry:
                at_far = [each["threshold"] for each in entry["at_far"] if each["far"] in _RATES.values()]
                return _strictest([entry["best_accuracy"]["threshold"], *at_far])
    return None


def validated_threshold(checkpoint: dict[str, Any]) -> float | None:
    """Of the last validation before the checkpoint, whose figures ``Reporter`` keeps in it."""
    match checkpoint:
        case {"callbacks": {"Tracker": {"figures": dict(figures)}}}:
            names = [name for name in figures if re.fullmatch(r"val/(.+/)?threshold", str(name))]
            for name in sorted(names, key=lambda name: name != "val/threshold"):  # or of the first .bin
                return _strictest(map(figures.get, [name, *(f"{name}_at_far_{rate}" for rate in _RATES)]))
    return None


def _strictest(values: Iterable[object]) -> float | None:
    return max((value for value in values if isinstance(value, float) and math.isfinite(value)), default=None)
