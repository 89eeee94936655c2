"""Search a gallery with each query: Recall@k and mean average precision."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import digamma
from torch import Tensor

from ...data.tables.spellings import match_classes
from ...errors import UserError
from ...tracking.report import Chance, Report
from .search_files import SearchFiles

log = logging.getLogger(__name__)

_SCORES_AT_ONCE = 1 << 22


class Side(NamedTuple):
    """Each image's row of the embeddings, its class and its view, all int64 ``[N]``."""

    rows: Tensor
    labels: Tensor
    views: Tensor

    def take(self, which: Tensor) -> "Side":
        return Side(*(column[which] for column in self))


@dataclass(frozen=True)
class Retrieval:
    """A query's matches are the gallery's images of its class. Those of its own view are not ranked."""

    query: Side
    gallery: Side

    @classmethod
    def of(
        cls, query: SearchFiles, in_query: list[int], gallery: SearchFiles, in_gallery: list[int], start: int
    ) -> "Retrieval":
        """Of the readable images. The gallery's embeddings begin at row ``start``, the queries' at 0."""
        classes: dict[str, int] = {}
        views: dict[tuple[int, str], int] = {}

        held_names, own_names = gallery.identities, query.identities
        places = match_classes(own_names, held_names, query.source)
        asked_names = [own if i is None else held_names[i] for own, i in zip(own_names, places, strict=True)]

        def side(source: SearchFiles, names: list[str], readable: list[int], first_row: int) -> Side:
            numbers = [classes.setdefault(name, len(classes)) for name in names]
            labels = [numbers[label] for label in source.files.labels[readable].tolist()]
            seen = zip(labels, map(source.view, readable), strict=True)
            columns = (labels, [views.setdefault(view, len(views)) for view in seen])
            rows = torch.arange(len(readable)) + first_row
            return Side(rows, *(torch.tensor(column, dtype=torch.int64) for column in columns))

        asked, held = side(query, asked_names, in_query, 0), side(gallery, held_names, in_gallery, start)
        of_class = held.labels.bincount(minlength=len(classes))[asked.labels]
        answerable = of_class > held.views.bincount(minlength=len(views))[asked.views]
        if not answerable.any():
            raise UserError(
                f"No image of {query.source} has a match in {gallery.source}.\n"
                "A match is another image under the same folder name or label, from another camera if named."
            )
        if not answerable.all():
            example = query.files.path(in_query[int(answerable.int().argmin())])
            log.warning(
                "Leaving out %d of %d queries, which have no match in the gallery, such as %s.",
                *(int((~answerable).sum()), len(answerable), example),
            )
        return cls(asked.take(answerable), held)

    def score(self, embeddings: Tensor, ranks: Sequence[int]) -> Report:
        """Score unit ``embeddings``, ``[N, D]``. Zero rows were not embedded, and are left out."""
        embedded = embeddings.any(1)
        sides = (Side(*(c.to(embeddings.device) for c in side)) for side in (self.query, self.gallery))
        query, gallery = (side.take(embedded[side.rows]) for side in sides)
        first, precision = rank_matches(embeddings, query, gallery)
        if not len(first):
            return Report(lines=["No query has a match among the images that were embedded."])
        recalls = {k: (first <= k).double().mean().item() for k in ranks}
        metrics = {
            "map": precision.mean().item(),
            **{f"recall_at_{k}": share for k, share in recalls.items()},
        }
        report = Report(metrics, chance=chances(query, gallery, ranks))
        figures = [f"mAP {report.beside_chance('map')}"]
        figures += [f"Recall@{k} {report.beside_chance(f'recall_at_{k}')}" for k in recalls]
        report.lines = [f"{len(first):,} queries in a gallery of {len(gallery.rows):,}: {', '.join(figures)}"]
        return report


def chances(query: Side, gallery: Side, ranks: Sequence[int]) -> dict[str, Chance]:
    """What a gallery in random order gives on average."""

    def in_gallery(asked: Tensor, held: Tensor) -> np.ndarray:
        return held.bincount(minlength=int(asked.max()) + 1)[asked].cpu().numpy()

    ignored = in_gallery(query.views, gallery.views)
    matches = in_gallery(query.labels, gallery.labels) - ignored
    ranked, matches = len(gallery.rows) - ignored[matches > 0], matches[matches > 0]
    others = (matches - 1) / np.maximum(ranked - 1, 1)  # how likely another place is to hold a match
    harmonic = digamma(ranked + 1) + np.euler_gamma
    levels = {"map": others + (1 - others) * harmonic / ranked}
    for k in ranks:
        misses = np.ones(len(matches))
        for place in range(min(k, len(gallery.rows))):
            misses *= np.maximum(ranked - matches - place, 0) / np.maximum(ranked - place, 1)
        levels[f"recall_at_{k}"] = 1 - misses
    return {name: Chance(min(1.0, float(each.mean())), len(matches)) for name, each in levels.items()}


def rank_matches(embeddings: Tensor, query: Side, gallery: Side) -> tuple[Tensor, Tensor]:
    """For each query that has a match, its first one's rank from 1 and its average precision, on the CPU.

    Only a query's matches are sorted, and the rest of the gallery is counted into the gaps between them.
    An image that ties with a match stands before it, so a model that says the same of everything fails.
    """
    held = embeddings[gallery.rows]
    firsts = torch.zeros(len(query.rows), dtype=torch.int64, device=held.device)
    precisions = torch.zeros(len(query.rows), device=held.device)
    step = max(1, _SCORES_AT_ONCE // max(1, len(held)))
    for start in range(0, len(query.rows), step):
        rows, labels, views = (column[start : start + step] for column in query)
        scores, is_match = embeddings[rows] @ held.T, labels[:, None] == gallery.labels
        is_ignored = is_match & (views[:, None] == gallery.views)
        scores.masked_fill_(is_ignored, -math.inf)
        counts = is_match.logical_xor_(is_ignored).sum(1, keepdim=True)
        if not (most := int(counts.max())):
            continue
        matches = scores.where(is_match, math.inf).topk(most, largest=False).values  # rising, then padding
        gaps = torch.searchsorted(matches, scores, right=True)
        in_gap = gaps.new_zeros(len(rows), most + 1).scatter_add_(1, gaps, gaps.new_ones(()).expand_as(gaps))
        found = len(held) - in_gap.cumsum(1)[:, :-1]  # the images that score at least as each match does
        right = counts - torch.searchsorted(matches, matches)
        first = (found - right).gather(1, (counts - 1).clamp(min=0)) + 1
        firsts[start : start + step] = (first * (counts > 0))[:, 0]
        precisions[start : start + step] = (right / found.clamp(min=1)).sum(1) / counts[:, 0]
    return firsts[firsts > 0].cpu(), precisions[firsts > 0].cpu().double()
