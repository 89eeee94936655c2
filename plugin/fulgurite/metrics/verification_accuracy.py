"""The cross-validated pair accuracy of LFW and the sets modelled on it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .pairs import PairMetric

_GRID_STEP = 0.01
_GRID_SIZE = 400  # squared distances 0, 0.01, ..., 3.99
_STRAY_PAIRS = 2  # that a step of the grid may split badly by chance, even in a list with no other errors
_LARGEST_COSINE = 1.05  # leaves room for 16-bit rounding


class VerificationAccuracy(PairMetric):
    """LFW's k-fold verification accuracy: each fold is scored at the best threshold of the other folds.

    A pair is called the same when its squared distance, ``2 - 2 * cosine``, is below the threshold.
    That comes from InsightFace's grid, in steps of 0.01, unless the scores lie too close for it: where a
    threshold between two scores makes E errors, and the grid's best over 2 + √E more, that one is taken.

    Folds are contiguous and unshuffled, except that a list sorted by outcome is dealt out in turn,
    since its contiguous folds would each hold one outcome.

    ``compute()`` gives three scalars: the folds' mean ``accuracy``, their population deviation ``std``,
    and the cosine ``threshold`` that is best on all pairs.

    Args:
        folds: Number of folds, at least 2.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    def __init__(self, folds: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not hasattr(folds, "__index__") or folds < 2:
            raise ValueError(f"folds must be a whole number of at least 2, but is {folds!r}.")
        self.folds = int(folds)

    def _evaluate(self, scores: Tensor, same: Tensor) -> dict[str, Tensor]:
        if len(scores) < self.folds:
            raise ValueError(
                f"{self.folds} folds need at least {self.folds} pairs, but there are {len(scores)}."
                " Add pairs with update(), or ask for fewer folds."
            )
        if (largest := float(scores.abs().max())) > _LARGEST_COSINE:
            raise ValueError(
                f"scores must be cosines, but reach ±{largest:g}. Are the embeddings normalised?"
            )

        device, same = scores.device, same.cpu()
        distances, order = (2 - 2 * scores.cpu().double()).sort()
        same, fold = same[order], _assign_folds(same, self.folds)[order]
        accuracy = distances.new_empty(self.folds)
        for number in range(self.folds):
            tested = fold == number
            accepted = distances[tested] < _best_threshold(distances[~tested], same[~tested])
            accuracy[number] = (accepted == same[tested]).double().mean()
        result = {
            "accuracy": accuracy.mean(),
            "std": accuracy.std(correction=0),
            "threshold": 1 - _best_threshold(distances, same) / 2,
        }
        return {name: value.float().to(device) for name, value in result.items()}


def _assign_folds(same: Tensor, folds: int) -> Tensor:
    """Give each pair's fold, ``[N]``. The first ``N % folds`` folds get one pair more."""
    if (same[1:] != same[:-1]).sum() == 1:
        return torch.arange(len(same)) % folds
    fold = torch.arange(folds)
    return fold.repeat_interleave(len(same) // folds + (fold < len(same) % folds))


def _best_threshold(distances: Tensor, same: Tensor) -> Tensor:
    """Give the squared distance below which to accept a pair. ``distances`` are sorted, float64 ``[N]``."""
    errors = same.sum() + pad(torch.where(same, -1, 1).cumsum(0), (1, 0))  # on accepting the first k pairs
    grid = torch.arange(_GRID_SIZE, dtype=torch.float64) * _GRID_STEP
    on_grid, step = errors[torch.searchsorted(distances, grid)].min(0)  # the first of equals, as published
    is_gap = pad(distances[1:] > distances[:-1], (1, 1))
    fewest, count = errors.where(is_gap, len(same)).min(0)
    if on_grid - fewest <= _STRAY_PAIRS + fewest.sqrt():
        return grid[step]
    accepted, rejected = distances[count - 1], distances[count]
    middle = 2 - 2 * (1 - (accepted + rejected) / 4).float().double()  # so that its cosine is a float32
    return middle if middle > accepted else rejected  # neighbouring floats have nothing between them
