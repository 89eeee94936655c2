"""Open-set identification: true positive identification rates at fixed false positive ones."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .searches import SearchMetric, scored_chunks
from .tar_at_far import accept_rates, checked_rates


class TPIRAtFPIR(SearchMetric):
    """The share of known people who are named rightly (TPIR), while a given share of strangers is (FPIR).

    A query gets the label of its nearest gallery image if their cosine is strictly above the threshold. It is
    a stranger if the gallery has no match for it, as with any negative label. The threshold is the lowest
    that keeps to the rate, so it is always a stranger's score and nothing is interpolated.

    Args:
        fpirs: False positive identification rates, each between 0 and 1.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    _vectors = ("tpir", "threshold", "supported")

    def __init__(self, fpirs: float | Sequence[float] = (1e-1, 1e-2), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fpirs = checked_rates("fpirs", fpirs)

    def compute(self) -> dict[str, Tensor]:
        """Evaluate the images of every batch and rank.

        Returns:
            ``tpir``, ``threshold`` and ``supported``, each ``[len(fpirs)]``. ``supported`` is false where
            there are fewer than ``1 / fpir`` strangers, too few to measure that rate.
        """
        return self._evaluate_all()

    def _measure(self, query: Sequence[Tensor], gallery: Sequence[Tensor]) -> dict[str, Tensor]:
        match, other = query[0].new_full((2, len(query[0])), -math.inf)  # each query's best of either kind
        for rows, scores, is_match in scored_chunks(query, gallery) if len(gallery[0]) else ():
            match[rows] = scores.where(is_match, -math.inf).amax(1)
            other[rows] = scores.masked_fill_(is_match, -math.inf).amax(1)
        is_known = match.isfinite()
        known, strangers = match.where(match > other, -math.inf)[is_known], other[~is_known]
        if len(known) == 0 or len(strangers) == 0:
            raise ValueError(
                f"TPIRAtFPIR needs queries of both kinds, not {len(known)} with a match in the gallery and "
                f"{len(strangers)} strangers. If these are only the first few batches, skip compute() while "
                "trainer.sanity_checking."
            )
        return dict(zip(self._vectors, accept_rates(known, strangers, self.fpirs), strict=True))
