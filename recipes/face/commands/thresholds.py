"""Measure the cosine thresholds of a face model as it is deployed: one pass an image, and no mirror."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from fulgurite import TARAtFAR, VerificationAccuracy

from ...config.instantiate import build
from ...config.planning import Plan
from ...config.targets import OWN_CLASS
from ...data.images.sizes import ImageSizes
from ...data.loading.loaders import ImageLoader, ordered_batches
from ...errors import UserError
from ...inference.network import Network
from ...tracking.report import Chance
from ...training.components import build_data
from ..data import FaceData, checkpoint_arguments
from ..metrics import FOLDS, Scorer, cosines
from ..plots import format_cosine
from ..verification import Verification

log = logging.getLogger(__name__)

_DECADES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_SOURCES = ("root", "val_root", "pairs", "bins")
_CURE = (
    "To get them, export with data.bins=FILE.bin, or data.root=FOLDER of identities that it has not learnt."
)


class ScoredPairs(NamedTuple):
    """One set's ``cosines``, float32 ``[P]``, and which pairs are the ``same``, bool ``[P]``, on the CPU."""

    name: str
    cosines: Tensor
    same: Tensor


def measure_thresholds(plan: Plan, network: Network) -> dict[str, Any]:
    """Give an entry for each set of pairs. That the run's own data is gone does not stop an export."""
    assert plan.checkpoint
    measure, data, saved = plan.config["measure"], plan.config["data"], plan.checkpoint.values
    named = [key for key in _SOURCES if data[key] not in (None, saved.get(f"data.{key}"))]
    if measure is False:
        if named:
            raise UserError(f"With measure=false, data.{named[0]} would be ignored. Leave one of them out.")
        return {}
    fars = sorted({*_DECADES, *build("verification", plan.config["verification"], Scorer).fars}, reverse=True)
    is_asked_for = measure or bool(named)
    network.place(plan.config["trainer"])
    try:
        sets = list(score_pair_sets(plan, network))
        if not sets:
            raise UserError(f"There are no validation pairs.{f' {_CURE}' if is_asked_for else ''}")
    except UserError as error:
        if is_asked_for:
            raise
        log.warning("No thresholds were measured. %s\n%s", str(error).partition("\n")[0], _CURE)
        return {}
    return {pairs.name: _thresholds(pairs, fars) for pairs in sets}


def score_pair_sets(plan: Plan, embed: Callable[[Tensor], Tensor]) -> Iterator[ScoredPairs]:
    """Score each set of image pairs that ``eval`` would, the run's own first.

    ``embed`` maps uint8 RGB ``[N, 3, H, W]`` on the CPU, at the decoded size, to ``[N, D]`` of any norm.
    Without data, bare weights and a run on a user's ``dataset`` give no set.
    """
    data = build_data(plan, None, ImageSizes.of(plan.config), FaceData, **checkpoint_arguments(plan))
    checkpoint = plan.checkpoint
    if data.is_built_in and checkpoint and (checkpoint.is_bare or f"dataset{OWN_CLASS}" in checkpoint.values):
        return
    data.prepare(training=False, only_pairs=True)
    for val_set in data.sets:
        pairs, images = val_set.protocol, val_set.parts[0].images
        assert isinstance(pairs, Verification)
        name = val_set.name or ("built-in" if data.is_built_in else "validation")
        batches = ordered_batches(len(images), data.batch_size, 0, 1)
        loader = ImageLoader(images, batches, data.tally, workers=data.workers(), pin=False)
        with torch.no_grad():
            progress = tqdm(loader, desc=f"Embedding {name}", unit="batch", delay=2, leave=False)
            embeddings = torch.cat([embed(pixels).float().cpu() for pixels, _ in progress])
        yield ScoredPairs(name, cosines(normalize(embeddings), pairs.pairs), pairs.same)


def _thresholds(pairs: ScoredPairs, fars: Sequence[float]) -> dict[str, Any]:
    name, scores, same = pairs
    if not scores.isfinite().all():
        raise UserError("Some embeddings are not finite. If training diverged, take an earlier checkpoint.")
    entry: dict[str, Any] = {"same_pairs": int(same.sum()), "different_pairs": int((~same).sum())}
    if same.all() or not same.any():
        log.warning("%s gives no thresholds: it takes both same and different pairs.", name)
        return entry
    accuracy = VerificationAccuracy(min(FOLDS, len(same)))(scores, same)
    best = {"threshold": accuracy["threshold"].item(), "accuracy": round(accuracy["accuracy"].item(), 6)}
    rates = {key: values.tolist() for key, values in TARAtFAR(fars)(scores, same).items()}
    at_far = [
        {"far": far, "threshold": rates["threshold"][place], "tar": round(rates["tar"][place], 6)}
        for place, far in enumerate(fars)
        if rates["supported"][place]
    ]
    chance = Chance(max(entry.values()) / len(same), len(same))  # of giving all pairs the commoner outcome
    shown = chance.beside(best["accuracy"])
    log.info("%s, unmirrored: accuracy %s at cosine %s", name, shown, format_cosine(best["threshold"]))
    for rate in at_far:
        shown = Chance(rate["far"], entry["same_pairs"]).beside(rate["tar"])
        log.info("  FAR %g: TAR %s at cosine %s", rate["far"], shown, format_cosine(rate["threshold"]))
    return entry | {"best_accuracy": best | {"chance": round(chance.level, 6)}, "at_far": at_far}
