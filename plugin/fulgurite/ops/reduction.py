"""The ``reduction`` argument of the losses."""

from torch import Tensor

REDUCTIONS = ("mean", "sum", "none")


def reduce_rows(losses: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """Reduce per-row losses that are 0 where the label is negative; the mean leaves those rows out."""
    if reduction == "none":
        return losses
    total = losses.sum()
    return total if reduction == "sum" else total / (labels >= 0).sum().clamp_min(1)
