"""Chance levels of mAP, CorLoc and the tag metrics: those of a detector that never looks.

It gives every photo one centred box, of the size that suits the set best, and random scores. Objects are
often large and central, so that is far above 0 on many sets. Where they are small, it does better to give
one of the photo's proposals at random, as a detector does that has learnt nothing.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torchvision.ops import box_iou

from ...tracking.report import Chance
from ..photos import Photo

_SIDES = torch.tensor([1, 0.85, 0.7, 0.55, 0.4, 0.25])[:, None]  # shares of the photo's
_GUESSES = torch.cat([(1 - _SIDES).expand(-1, 2), (1 + _SIDES).expand(-1, 2)], 1) / 2
_DRAWS = 100

Proposals = Mapping[Photo, np.ndarray]


def corloc_chance(photos: Sequence[Photo], classes: int, proposals: Proposals | None = None) -> Chance:
    """The chance level of CorLoc. ``photos`` must have a box among them."""
    hits, present = _hit_rates(photos, classes, proposals, with_difficult=True)
    counts = (present > 0).sum(0)
    level = (hits.sum(1)[:, counts > 0] / counts[counts > 0]).mean(1).max()
    return Chance(float(level), _effective_samples(counts))


def map_chance(
    photos: Sequence[Photo], classes: int, eleven_point: bool, proposals: Proposals | None = None
) -> Chance:
    """The chance level of mAP. ``photos`` must have a box among them that is not difficult."""
    hits, present = _hit_rates(photos, classes, proposals, with_difficult=False)
    objects, rng = present.sum(0), np.random.default_rng(0)
    scored = np.flatnonzero(objects)
    best = (hits.sum(1)[:, scored] / objects[scored]).mean(1).argmax()
    all_hits, _ = _hit_rates(photos, classes, proposals, with_difficult=True)
    ignored = (all_hits[best] - hits[best]).sum(0).astype(int)
    draws = np.zeros(_DRAWS)
    for label in scored:
        odds, wanted = hits[best, :, label], objects[label]
        odds, precision = odds[odds > 0], np.zeros((_DRAWS, wanted))
        for row in precision:
            found = int((rng.random(len(odds)) < odds).sum())
            row[:found] = _random_precision(max(len(present) - ignored[label], found), found, rng)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        places = ((np.arange(11) * wanted + 9) // 10).clip(1) - 1 if eleven_point else slice(None)
        draws += envelope[:, places].mean(1) / len(scored)
    return _from_draws(draws, _effective_samples(objects))


def tag_chances(tagged: np.ndarray) -> dict[str, Chance]:
    """Chance levels for tags, bool ``[N, C]``: a random ranking, every tag, and the commonest set."""
    if not len(tagged):
        return {}
    commonest = np.unique(tagged, axis=0, return_counts=True)[1].max()
    chances = {"tag_accuracy": Chance(float(commonest / len(tagged)), len(tagged))}
    if len(counts := tagged.sum(0)[tagged.any(0)]):
        rng, samples = np.random.default_rng(0), _effective_samples(counts)
        by_class = [
            [_random_precision(len(tagged), count, rng).mean() for _ in range(_DRAWS)] for count in counts
        ]
        chances["tag_map"] = _from_draws(np.mean(by_class, 0), samples)
        chances["tag_f1"] = Chance(float(np.mean(2 * counts / (counts + len(tagged)))), len(tagged))
    return chances


def _hit_rates(
    photos: Sequence[Photo], classes: int, proposals: Proposals | None, *, with_difficult: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Of the N photos with boxes known: each guess's chance to hit ``[G, N, C]``, and the objects ``[N, C]``.

    The last guess is a random proposal.
    """
    known, boxes, cells = [(photo, photo.truth) for photo in photos if photo.truth], [], []
    hits = np.zeros((len(_GUESSES) + 1, len(known) * classes), np.float32)
    for row, (photo, truth) in enumerate(known):
        crowd = np.zeros_like(truth.difficult) if truth.crowd is None else truth.crowd
        counted = ~(crowd if with_difficult else truth.difficult)
        boxes.append(truth.boxes[counted] / np.array(photo.size[::-1] * 2, np.float32))
        cells.append(row * classes + truth.labels[counted])
        if proposals and len(proposals[photo]):
            fits = box_iou(torch.tensor(truth.boxes[counted]), torch.tensor(proposals[photo])).numpy() > 0.5
            for place in np.unique(cells[-1]):
                hits[-1, place] = fits[cells[-1] == place].any(0).mean()
    cell, shape = np.concatenate(cells), (len(known), classes)
    guess, box = (box_iou(_GUESSES, torch.from_numpy(np.concatenate(boxes))) > 0.5).numpy().nonzero()
    hits[guess, cell[box]] = 1
    return hits.reshape(-1, *shape), np.bincount(cell, minlength=hits.shape[1]).reshape(shape)


def _random_precision(photos: int, right: int, rng: np.random.Generator) -> np.ndarray:
    """The precision on reaching each of the ``right`` photos, in a random order."""
    ranks = np.sort(rng.choice(photos, right, replace=False, shuffle=False))
    return np.arange(1, right + 1) / (ranks + 1)


def _effective_samples(counts: np.ndarray) -> int:
    """The effective sample size of a mean over classes that have ``counts`` each."""
    return round(np.count_nonzero(counts) ** 2 / (1 / counts[counts > 0]).sum())


def _from_draws(draws: np.ndarray, samples: int) -> Chance:
    """A chance level from simulated ``draws``, as of ``samples`` samples if those hardly vary."""
    level, variance = float(draws.mean()), float(draws.var())
    return Chance(level, max(1, round(level * (1 - level) / variance)) if variance > 1e-12 else samples)
