"""Rank-k accuracy and mean average precision of a gallery search, as re-identification reports them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import rank_zero_warn

from .searches import SearchMetric, scored_chunks


class RetrievalMetrics(SearchMetric):
    """Rank-k accuracy (CMC) and mAP of searching a gallery by cosine similarity, as on Market-1501.

    A query's matches are the gallery's images of its label. Those from its own camera are not ranked, nor
    are junk images, which have a negative label. A query with no match is left out. The embeddings are kept
    in float32, and about 4 million scores exist at a time.

    Args:
        ranks: Each k for which ``rank_k`` is given.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    def __init__(self, ranks: int | Sequence[int] = (1, 5, 10), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        given = np.atleast_1d(np.asarray(ranks))
        if given.ndim > 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 1)):
            raise ValueError(f"ranks must be whole numbers from 1 up, such as (1, 5), but are {ranks!r}.")
        self.ranks = tuple(given.tolist())

    def compute(self) -> dict[str, Tensor]:
        """Evaluate the images of every batch and rank.

        Returns:
            ``map`` and each ``rank_k``, from 0 to 1, and ``num_queries``: how many had a match.
            If none had, the others are NaN.
        """
        result = self._evaluate_all()
        if not result["num_queries"]:
            rank_zero_warn(
                "RetrievalMetrics gives NaN: no query has a match in the gallery, from another camera if "
                "cameras are given. That is usual in Lightning's sanity check, which sees few batches."
            )
        return result

    def _measure(self, query: Sequence[Tensor], gallery: Sequence[Tensor]) -> dict[str, Tensor]:
        first_ranks, precisions = rank_matches(query, gallery)
        result = {"map": precisions.mean()}
        result |= {f"rank_{k}": (first_ranks <= k).double().mean() for k in self.ranks}
        result["num_queries"] = torch.tensor(len(first_ranks))
        return {name: value.float() for name, value in result.items()}


def rank_matches(query: Sequence[Tensor], gallery: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each query that has a match, its first one's rank from 1 and its average precision, on the CPU.

    Only a query's matches are sorted, and the rest of the gallery is counted into the gaps between them.
    An image that ties with a match stands before it, so a model that says the same of everything fails.

    Args:
        query: Embeddings ``[Q, D]``, labels ``[Q]`` and cameras ``[Q]``.
        gallery: The same of the gallery.
    """
    size, device = len(gallery[0]), gallery[0].device
    first_ranks = torch.zeros(len(query[0]), dtype=torch.int64, device=device)
    precisions = torch.zeros(len(query[0]), device=device)
    for rows, scores, is_match in scored_chunks(query, gallery):
        counts = is_match.sum(1, keepdim=True)
        if not (most := int(counts.max())):
            continue
        matches = scores.where(is_match, math.inf).topk(most, largest=False).values  # rising, then padding
        gaps = torch.searchsorted(matches, scores, right=True)
        in_gap = gaps.new_zeros(len(gaps), most + 1).scatter_add_(1, gaps, gaps.new_ones(()).expand_as(gaps))
        retrieved = size - in_gap.cumsum(1)[:, :-1]  # the images that score at least as each match does
        correct = counts - torch.searchsorted(matches, matches)
        first = (retrieved - correct).gather(1, (counts - 1).clamp(min=0)) + 1
        first_ranks[rows] = (first * (counts > 0))[:, 0]
        precisions[rows] = (correct / retrieved.clamp(min=1)).sum(1) / counts[:, 0]
    return first_ranks[first_ranks > 0].cpu(), precisions[first_ranks > 0].cpu().double()
