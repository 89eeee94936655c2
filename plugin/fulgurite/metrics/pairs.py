"""What the verification metrics share: collecting scored pairs across batches and ranks."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torchmetrics.utilities import dim_zero_cat

from .._compat.torchmetrics import GatheredMetric


class PairMetric(GatheredMetric):
    """A metric of a whole list of pairs, each with a score and a same-or-different outcome."""

    _state_dtypes: ClassVar = {"scores": torch.float32, "same": torch.uint8, "index": torch.int64}

    scores: list[Tensor]
    same: list[Tensor]
    index: list[Tensor]

    def update(self, scores: Tensor, same: Tensor, *rest: Tensor | None, index: Tensor | None = None) -> None:
        """Add pairs, as ``update(scores, same, index)`` or ``update(first, second, same, index)``.

        Args:
            scores: Cosine similarities, ``[N]``; or the two sides' embeddings, ``[N, D]`` each.
            same: Whether each pair shows one identity, ``[N]``, bool or 0 and 1.
            index: Optionally each pair's position in the list, ``[N]``. With it the order of arrival
                does not matter, and a pair that a ``DistributedSampler`` repeats counts once.
        """
        scores, same, index = _read_pairs(scores, same, *rest, index=index)
        self.scores.append(scores)
        self.same.append(same)
        self.index.append(index)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Add pairs, and evaluate them on their own. The pairs are kept even if they are too few."""
        return self._evaluate(*_in_list_order(*self._add_batch(*args, **kwargs)))

    def compute(self) -> dict[str, Tensor]:
        """Evaluate the pairs of every batch and rank."""
        if len(self.scores) == 0:
            raise ValueError(f"{type(self).__name__} has no pairs. Call update() before compute().")
        return self._evaluate(*_in_list_order(*map(dim_zero_cat, (self.scores, self.same, self.index))))

    @abstractmethod
    def _evaluate(self, scores: Tensor, same: Tensor) -> dict[str, Tensor]:
        """Give the result for float32 ``scores`` and bool ``same``, both ``[N]`` and in list order."""


def _read_pairs(scores: Any, same: Any, *rest: Any, index: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Check ``update``'s arguments, and copy them into the states' dtypes. No index gives an empty one."""
    scores = torch.as_tensor(scores).detach()
    if scores.ndim == 2 and scores.shape[1] > 1 and rest and rest[0] is not None:
        scores, same, rest = _cosine(scores, torch.as_tensor(same).detach()), rest[0], rest[1:]
    if len(rest) + (index is not None) > 1:
        raise TypeError("update takes (scores, same, index) or (first, second, same, index).")
    index = rest[0] if rest else index

    same = torch.as_tensor(same, device=scores.device)
    if scores.ndim != 1 or same.shape != scores.shape:
        raise ValueError(
            f"scores and same must both have shape [N], but have {list(scores.shape)} and {list(same.shape)}."
            " For embeddings, call update(first, second, same)."
        )
    if not scores.is_floating_point():
        raise TypeError(
            f"scores must be floating point, but are {scores.dtype}. Are scores and same swapped?"
        )
    scores = scores.to(torch.float32, copy=True)
    if broken := int(scores.isfinite().logical_not().sum()):
        raise ValueError(f"{broken} of {len(scores)} scores are NaN or infinite. Has training diverged?")
    if same.dtype != torch.bool and len(strays := same[(same != 0) & (same != 1)]):
        raise ValueError(f"same must be 1 for one identity and 0 for two, but holds {strays[0].item():g}.")

    if index is None:
        return scores, same.to(torch.uint8, copy=True), scores.new_empty(0, dtype=torch.int64)
    index = torch.as_tensor(index, device=scores.device)
    if index.shape != scores.shape or index.is_floating_point() or index.dtype == torch.bool:
        raise ValueError(
            f"index must be {len(scores)} integers, each pair's position in the list,"
            f" but is {index.dtype} of shape {list(index.shape)}."
        )
    return scores, same.to(torch.uint8, copy=True), index.to(torch.int64, copy=True)


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape or not (first.is_floating_point() and second.is_floating_point()):
        raise ValueError(
            "the two sides' embeddings must be floating point and of one shape [N, D], but are"
            f" {first.dtype} {list(first.shape)} and {second.dtype} {list(second.shape)}."
        )
    return (normalize(first.float()) * normalize(second.float())).sum(1)


def _in_list_order(scores: Tensor, same: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Sort the pairs by their positions, if they have any, and keep the first of each position."""
    if len(index) == 0:
        return scores, same.bool()
    if len(index) != len(scores):
        raise ValueError(f"only {len(index)} of {len(scores)} pairs have an index. Give one to all or none.")
    index, order = index.sort(stable=True)
    scores, same = scores[order], same[order].bool()
    repeated = index[1:] == index[:-1]
    if len(clashes := index[1:][repeated & (same[1:] != same[:-1])]):
        raise ValueError(
            f"index {int(clashes[0])} names both a same and a different pair."
            " It must count through the whole list, not through the batch."
        )
    keep = torch.cat([repeated.new_ones(1), ~repeated])
    return scores[keep], same[keep]
