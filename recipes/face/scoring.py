"""From validation embeddings to figures, words and charts."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fulgurite import TARAtFAR, VerificationAccuracy

from ..run.task import Report
from .charts import ScoreCounts, histogram, roc_curve
from .verification import Verification

_FOLDS = 10
_IMAGES_A_TURN = 20


class Scorer:
    """Scores the pair list and, where the images have identities, every pair of them.

    Args:
        fars: False accept rates at which to report the true accept rate and its threshold.
        max_images: All pairs are taken among at most this many images. Memory grows with its square.
    """

    def __init__(self, *, fars: Sequence[float], max_images: int) -> None:
        if max_images < 2:
            raise ValueError(f"max_images must be at least 2, not {max_images}.")
        self.fars, self.max_images = TARAtFAR(fars).fars, max_images

    def __call__(self, embeddings: Tensor, verification: Verification) -> Report:
        """Score unit ``embeddings``, ``[N, D]``. Zero rows were not embedded, and are left out."""
        if not embeddings.isfinite().all():
            return Report(
                lines=["Nothing was scored, as some embeddings are not finite. Lower optimizer.lr."]
            )
        report, device = Report(), embeddings.device
        embedded = embeddings.any(1).cpu()
        usable = embedded[verification.pairs].all(1)
        first, second = verification.pairs[usable].to(device).unbind(1)
        parts = zip(first.split(65_536), second.split(65_536), strict=True)
        scores = torch.cat([(embeddings[one] * embeddings[other]).sum(1) for one, other in parts])
        same = verification.same[usable].to(device)

        self._add_accuracy(report, scores, same)
        counts = {"pair list": self._add_rates(report, scores, same, "", "Pair list")}
        if verification.identities is not None:
            rows = embedded.nonzero()[:, 0]
            rows = rows[choose_images(verification.identities[rows], self.max_images)]
            scores, same = all_pairs(embeddings[rows.to(device)], verification.identities[rows].to(device))
            title = f"All pairs of {len(rows):,} images"
            if len(rows) < embedded.sum():
                title += f" out of {embedded.sum():,} (verification.max_images)"
            counts["all pairs"] = self._add_rates(report, scores, same, "all_pairs_", title)

        if drawn := {name: count for name, count in counts.items() if count}:
            report.pictures["roc"] = partial(roc_curve, drawn)
            name, count = list(drawn.items())[-1]
            report.pictures["scores"] = partial(histogram, name, count, report.metrics.get("threshold"))
        return report

    def _add_accuracy(self, report: Report, scores: Tensor, same: Tensor) -> None:
        if len(same) < 2 or same.all() or not same.any():
            report.lines.append("Too few pairs for an accuracy: it takes both same and different ones.")
            return
        folds = min(_FOLDS, len(same))
        metric = VerificationAccuracy(folds, sync_on_compute=False)
        metric.update(scores, same)
        result = metric.compute()
        accuracy, std, threshold = (result[name].item() for name in ("accuracy", "std", "threshold"))
        report.metrics |= {"accuracy": accuracy, "accuracy_std": std, "threshold": threshold}
        report.lines.append(
            f"Pair accuracy {accuracy:.4f} ± {std:.4f} ({folds} folds) at cosine threshold {threshold:.3f}"
        )

    def _add_rates(
        self, report: Report, scores: Tensor, same: Tensor, prefix: str, title: str
    ) -> ScoreCounts | None:
        genuine = int(same.sum())
        impostors = len(same) - genuine
        report.lines.append(f"{title}: {genuine:,} same, {impostors:,} different")
        if not (genuine and impostors):
            report.lines.append("  Too few pairs for any FAR: it takes both kinds.")
            return None
        metric = TARAtFAR(self.fars, sync_on_compute=False)
        metric.update(scores, same)
        result = {name: values.tolist() for name, values in metric.compute().items()}
        for place, far in enumerate(self.fars):
            name = np.format_float_scientific(far, trim="-", exp_digits=1)
            if not result["supported"][place]:
                needed = math.ceil(round(1 / far, 6))
                report.lines.append(f"  FAR {name}: too few pairs, it takes {needed:,} different ones")
                continue
            tar, threshold = result["tar"][place], result["threshold"][place]
            report.metrics[f"{prefix}tar_at_far_{name}"] = tar
            report.metrics[f"{prefix}threshold_at_far_{name}"] = threshold
            report.lines.append(f"  FAR {name}: TAR {tar:.4f} at cosine threshold {threshold:.3f}")
        return ScoreCounts.of(scores, same)


def all_pairs(embeddings: Tensor, identities: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and the outcome of each unordered pair, both ``[N·(N − 1)/2]``."""
    upper = torch.ones(len(embeddings), len(embeddings), dtype=torch.bool, device=embeddings.device).triu(1)
    return (embeddings @ embeddings.T)[upper], (identities[:, None] == identities)[upper]


def choose_images(identities: Tensor, count: int) -> Tensor:
    """Positions of up to ``count`` images, the same ones every time.

    Identities take turns, in a shuffled order, to give up to 20 images. Single images drawn from a large
    set would leave almost no same pairs, and whole identities could leave no different ones.
    """
    _, person, sizes = identities.unique(return_inverse=True, return_counts=True)
    by_person = person.argsort(stable=True)
    place = torch.empty_like(person)
    place[by_person] = torch.arange(len(person)) - (sizes.cumsum(0) - sizes)[person[by_person]]
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0))
    turn = place // min(_IMAGES_A_TURN, max(1, count // 2))
    return (turn * len(sizes) + order[person]).argsort(stable=True)[:count]
