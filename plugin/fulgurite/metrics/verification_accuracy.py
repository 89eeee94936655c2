"""The cross-validated pair accuracy of LFW and the sets modelled on it."""

from typing import Any

import torch
from torch import Tensor

from .pairs import PairMetric

_GRID_STEP = 0.01
_GRID_SIZE = 400  # squared distances 0, 0.01, ..., 3.99
_LARGEST_COSINE = 1.05  # leaves room for 16-bit rounding


class VerificationAccuracy(PairMetric):
    """Pair accuracy, each fold judged at the threshold that is best on the other folds.

    A pair is called the same when its squared distance, ``2 - 2 * cosine``, is below the threshold.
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
        grid = torch.arange(_GRID_SIZE, dtype=torch.float64) * _GRID_STEP
        fold = _assign_folds(same, self.folds)
        correct = _count_correct(2 - 2 * scores.cpu().double(), same, fold, self.folds, grid)
        overall = correct.sum(0)
        best = (overall - correct).argmax(1)  # the first of equals, as the protocol has it
        accuracy = correct[torch.arange(self.folds), best].double() / fold.bincount()
        result = {
            "accuracy": accuracy.mean(),
            "std": accuracy.std(correction=0),
            "threshold": 1 - grid[overall.argmax()] / 2,
        }
        return {name: value.float().to(device) for name, value in result.items()}


def _assign_folds(same: Tensor, folds: int) -> Tensor:
    """Give each pair's fold, ``[N]``. The first ``N % folds`` folds get one pair more."""
    if (same[1:] != same[:-1]).sum() == 1:
        return torch.arange(len(same)) % folds
    fold = torch.arange(folds)
    return fold.repeat_interleave(len(same) // folds + (fold < len(same) % folds))


def _count_correct(distances: Tensor, same: Tensor, fold: Tensor, folds: int, grid: Tensor) -> Tensor:
    """Count each fold's right answers at each threshold, ``[folds, thresholds]``, from one histogram."""
    bins = len(grid) + 1
    first_accepting = torch.bucketize(distances, grid, right=True)
    histogram = ((fold * 2 + same) * bins + first_accepting).bincount(minlength=folds * 2 * bins)
    false_accepts, true_accepts = histogram.view(folds, 2, bins).cumsum(2).unbind(1)
    true_rejects = false_accepts[:, -1:] - false_accepts
    return (true_accepts + true_rejects)[:, :-1]
