"""Face metrics from validation embeddings: verification accuracy, TAR at FAR and retrieval."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from fulgurite import TARAtFAR, VerificationAccuracy

from ..tracking.report import TRAIN_SET, Chance, Report
from .mistakes import pair_sheet, query_sheet
from .plots import ScoreHistogram, format_cosine, histogram, roc_curve
from .validation.ijb import FARS, TemplatePairs
from .validation.retrieval import Retrieval
from .validation.sets import ValidationSet
from .verification import Verification

FOLDS = 10
_IMAGES_PER_IDENTITY = 20


class Scorer:
    """Scores the pair list and, where the images have identities, every pair of up to ``max_images``.

    With ``mistakes``, a report can also draw that many of the worst pairs or queries of each set.
    """

    def __init__(
        self, *, fars: Sequence[float], max_images: int, ranks: Sequence[int] = (1, 5, 10), mistakes: int = 0
    ) -> None:
        self.fars, self.max_images = TARAtFAR(fars).fars, max_images
        self.ranks, self.mistakes = ranks, mistakes

    def score_sets(self, sets: Sequence[ValidationSet], embeddings: Sequence[Tensor]) -> Report:
        """One report of all sets. Without pairs of the run's own, the ``.bin`` files get the plain names."""
        if not all(rows.isfinite().all() for rows in embeddings):
            return Report.not_finite("embeddings")
        whole, trained, of_bins = Report(), Report(), []
        for measured, rows in zip(sets, embeddings, strict=True):
            name, protocol = measured.name, measured.protocol
            if isinstance(protocol, Retrieval):
                report = protocol.score(rows, self.ranks)
            elif isinstance(protocol, TemplatePairs):
                report = _score_templates(rows, protocol)
            else:
                report = self(rows, protocol)
                of_bins += [report] if name and not measured.is_trained_on else []
            if self.mistakes:
                _add_mistakes(report, measured, rows, self.mistakes)
            (trained if measured.is_trained_on else whole).include(report, name)
        if len(of_bins) == sum(isinstance(each.protocol, Verification) for each in _validating(sets)):
            _add_mean(whole, of_bins)
        if trained.lines:
            whole.include(trained, TRAIN_SET)
        return whole

    def __call__(self, embeddings: Tensor, verification: Verification) -> Report:
        """Score finite unit ``embeddings``, ``[N, D]``. Zero rows were not embedded, and are left out."""
        report, device = Report(), embeddings.device
        embedded = embeddings.any(1).cpu()
        scores, same = _scored_pairs(embeddings, verification)

        _add_accuracy(report, scores, same)
        counts = {"pair list": _add_rates(report, scores, same, self.fars, "", "Pair list")}
        if verification.identities is not None:
            rows = embedded.nonzero()[:, 0]
            rows = rows[choose_images(verification.identities[rows], self.max_images)]
            scores, same = all_pairs(embeddings[rows.to(device)], verification.identities[rows].to(device))
            title = f"All pairs of {len(rows):,} images"
            if len(rows) < embedded.sum():
                title += f" out of {embedded.sum():,} (verification.max_images)"
            counts["all pairs"] = _add_rates(report, scores, same, self.fars, "all_pairs_", title)

        if drawn := {name: count for name, count in counts.items() if count}:
            report.plots["roc"] = partial(roc_curve, drawn)
            name, count = list(drawn.items())[-1]
            report.plots["scores"] = partial(histogram, name, count, report.metrics.get("threshold"))
        return report


def _add_mistakes(report: Report, measured: ValidationSet, embeddings: Tensor, count: int) -> None:
    """Templates get no picture, as each stands for many images."""
    protocol, parts = measured.protocol, measured.parts
    if isinstance(protocol, Retrieval) and report.metrics:
        report.plots["worst_queries"] = partial(query_sheet, parts, protocol, embeddings, count)
    if isinstance(protocol, Verification) and "threshold" in report.metrics:
        usable = embeddings.any(1).cpu()[protocol.pairs].all(1)
        draw = partial(pair_sheet, parts, protocol.names, threshold=report.metrics["threshold"], count=count)
        for name, same in (("false_matches", False), ("misses", True)):
            pairs = protocol.pairs[usable & (protocol.same == same)]
            report.plots[name] = partial(draw, pairs, cosines(embeddings, pairs).cpu(), same=same)


def _score_templates(templates: Tensor, protocol: TemplatePairs) -> Report:
    report = Report()
    if counts := _add_rates(report, *_scored_pairs(templates, protocol), FARS, "", "Template pairs"):
        report.plots["roc"] = partial(roc_curve, {"template pairs": counts})
    return report


def _add_accuracy(report: Report, scores: Tensor, same: Tensor) -> None:
    if same.all() or not same.any():
        report.lines.append("Too few pairs for an accuracy: it takes both same and different ones.")
        return
    folds = min(FOLDS, len(same))
    metric = VerificationAccuracy(folds, sync_on_compute=False)
    metric.update(scores, same)
    result = metric.compute()
    accuracy, std, threshold = (result[name].item() for name in ("accuracy", "std", "threshold"))
    report.metrics |= {"accuracy": accuracy, "accuracy_std": std, "threshold": threshold}
    genuine = int(same.sum())  # calling all pairs the same, or all different, takes no model
    report.chance["accuracy"] = Chance(max(genuine, len(same) - genuine) / len(same), len(same))
    report.lines.append(
        f"Pair accuracy {report.beside_chance('accuracy')}, ± {std:.4f} over {folds} folds, "
        f"at cosine threshold {format_cosine(threshold)}"
    )


def _add_rates(
    report: Report, scores: Tensor, same: Tensor, fars: Sequence[float], prefix: str, title: str
) -> ScoreHistogram | None:
    genuine = int(same.sum())
    impostors = len(same) - genuine
    report.lines.append(f"{title}: {genuine:,} same, {impostors:,} different")
    if not (genuine and impostors):
        report.lines.append("  Too few pairs for any FAR: it takes both kinds.")
        return None
    metric = TARAtFAR(fars, sync_on_compute=False)
    metric.update(scores, same)
    result = {name: values.tolist() for name, values in metric.compute().items()}
    for place, far in enumerate(fars):
        name = np.format_float_scientific(far, trim="-", exp_digits=1)
        if not result["supported"][place]:
            needed = math.ceil(round(1 / far, 6))
            report.lines.append(f"  FAR {name}: too few pairs, it takes {needed:,} different ones")
            continue
        tar, threshold = result["tar"][place], result["threshold"][place]
        report.metrics[f"{prefix}tar_at_far_{name}"] = tar
        report.metrics[f"{prefix}threshold_at_far_{name}"] = threshold
        report.chance[f"{prefix}tar_at_far_{name}"] = Chance(far, genuine)
        shown = report.beside_chance(f"{prefix}tar_at_far_{name}")
        report.lines.append(f"  FAR {name}: TAR {shown} at cosine threshold {format_cosine(threshold)}")
    return ScoreHistogram.of(scores, same)


def _add_mean(whole: Report, of_bins: list[Report]) -> None:
    if len(of_bins) == 1:
        whole.metrics |= of_bins[0].metrics
        whole.chance |= of_bins[0].chance
    elif of_bins and all("accuracy" in report.metrics for report in of_bins):
        chances = [report.chance["accuracy"] for report in of_bins]
        whole.metrics["accuracy"] = fmean(report.metrics["accuracy"] for report in of_bins)
        whole.chance["accuracy"] = Chance(
            fmean(chance.level for chance in chances), sum(chance.samples for chance in chances)
        )
        whole.lines.append(f"Mean accuracy of the {len(of_bins)} sets {whole.beside_chance('accuracy')}")


def _validating(sets: Sequence[ValidationSet]) -> list[ValidationSet]:
    return [measured for measured in sets if not measured.is_trained_on]


def monitor_of(sets: Sequence[ValidationSet]) -> str:
    """The metric by which ``best.ckpt`` is chosen. A user who gives queries cares most for them."""
    sets = _validating(sets)
    kinds = {type(measured.protocol) for measured in sets}
    if Retrieval in kinds:
        return "map"
    return f"{sets[0].name}/tar_at_far_1e-4" if kinds == {TemplatePairs} else "accuracy"


def cosines(embeddings: Tensor, pairs: Tensor) -> Tensor:
    """Cosine similarities of ``pairs`` ``[P, 2]`` of unit ``embeddings``, in chunks that a cache holds."""
    scores, step = embeddings.new_empty(len(pairs)), 512 if embeddings.is_cpu else 65_536
    for part, out in zip(pairs.to(embeddings.device).split(step), scores.split(step), strict=True):
        first, second = (embeddings.index_select(0, rows) for rows in part.unbind(1))
        torch.sum(first.mul_(second), 1, out=out)
    return scores


def _scored_pairs(embeddings: Tensor, listed: Verification | TemplatePairs) -> tuple[Tensor, Tensor]:
    """The cosines and outcomes of the pairs that have no zero row."""
    pairs, same, embedded = listed.pairs, listed.same, embeddings.any(1).cpu()
    if not embedded.all():
        usable = embedded[pairs].all(1)
        pairs, same = pairs[usable], same[usable]
    return cosines(embeddings, pairs), same.to(embeddings.device)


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
    turn = place // min(_IMAGES_PER_IDENTITY, max(1, count // 2))
    return (turn * len(sizes) + order[person]).argsort(stable=True)[:count]
