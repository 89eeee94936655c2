"""True accept rates at fixed false accept rates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .pairs import PairMetric


class TARAtFAR(PairMetric):
    """The true accept rate (TAR) of verification pairs at each given false accept rate (FAR).

    A pair is accepted when its score is strictly above the threshold. The threshold is the lowest that
    keeps to the rate, so it is always a different pair's score and nothing is interpolated.

    ``compute()`` gives ``tar``, ``threshold`` and ``supported``, each ``[len(fars)]``. ``supported`` is
    false where there are fewer than ``1 / far`` different pairs, too few to measure that rate.

    Args:
        fars: False accept rates, each between 0 and 1.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    _vectors = ("tar", "threshold", "supported")

    def __init__(self, fars: float | Sequence[float] = (1e-1, 1e-2, 1e-3), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fars = checked_rates("fars", fars)

    def _evaluate(self, scores: Tensor, same: Tensor) -> dict[str, Tensor]:
        genuine, impostor = scores[same], scores[~same]
        if len(genuine) == 0 or len(impostor) == 0:
            raise ValueError(
                f"TARAtFAR needs pairs of both kinds, not {len(genuine)} same and {len(impostor)} different."
                " If these are only the first few batches, skip compute() while trainer.sanity_checking."
            )
        return dict(zip(self._vectors, accept_rates(genuine, impostor, self.fars), strict=True))


def checked_rates(name: str, given: float | Sequence[float]) -> tuple[float, ...]:
    # By way of its digits, a float32 0.01 stays one in a hundred.
    rates = tuple(float(str(rate)) for rate in np.atleast_1d(np.asarray(given)))
    if not rates or not all(0 < rate < 1 for rate in rates):
        raise ValueError(f"{name} must be rates between 0 and 1, such as 1e-3, but are {given!r}.")
    return rates


def accept_rates(genuine: Tensor, impostor: Tensor, fars: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
    """For each rate: the share of ``genuine`` scores accepted, the threshold, and whether it is supported."""
    allowed = [_allowed_false_accepts(far, len(impostor)) for far in fars]
    threshold = impostor.topk(max(allowed) + 1).values[allowed]
    accepted = torch.stack([(genuine > value).count_nonzero() for value in threshold])
    return accepted.float() / len(genuine), threshold, torch.tensor(allowed, device=genuine.device) > 0


def _allowed_false_accepts(far: float, count: int) -> int:
    """Give the largest k with ``k / count <= far``. Flooring the product fails: 0.29 * 100 is below 29."""
    nearest = round(far * count)
    return nearest if nearest / count <= far else nearest - 1
