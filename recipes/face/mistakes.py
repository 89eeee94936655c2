"""Draw the pairs and the queries that a model does worst on."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..tracking.plots import captioned_sheet, name_lines
from .plots import format_cosine
from .validation.retrieval import Retrieval, Side
from .validation.sets import Part

_PAIRS_A_ROW, _RESULTS = 3, 5
_CHUNK_SCORES = 1 << 22


def worst_pairs(pairs: Tensor, badness: Tensor, count: int) -> list[int]:
    """The places of the ``count`` worst pairs. A bad image would fill them, so none repeats."""
    chosen: list[int] = []
    shown: set[int] = set()
    images = pairs.numpy()
    for place in badness.argsort(descending=True, stable=True).numpy():
        if shown.isdisjoint(images[place]):
            shown.update(images[place])
            chosen.append(int(place))
            if len(chosen) == count:
                break
    return chosen


def pair_sheet(
    parts: Sequence[Part],
    names: Sequence[str],
    pairs: Tensor,
    scores: Tensor,
    *,
    same: bool,
    threshold: float,
    count: int,
) -> Image:
    """Draw the worst of ``pairs`` ``[P, 2]``, which are all of the ``same`` identity or all of two."""
    is_wrong = (scores > threshold) != same
    worst = worst_pairs(pairs, -scores if same else scores, count)
    kind, verb, end = ("same", "rejected", "lowest") if same else ("different", "accepted", "highest")
    mistake, right = ("MISS", "rightly accepted") if same else ("FALSE MATCH", "rightly rejected")
    tiles, captions = [], []
    for place in worst:
        outcome = mistake if is_wrong[place] else right
        headings = (f"{outcome}, {format_cosine(float(scores[place]))}", "… with this")
        for row, heading in zip(pairs[place].tolist(), headings, strict=True):
            tiles.append(_pixels(parts, row))
            captions.append([heading, *name_lines(names[row])])
    title = (
        f"{int(is_wrong.sum()):,} of {len(pairs):,} {kind} pairs are {verb} at cosine "
        f"{format_cosine(threshold)}. The {len(worst)} {end} scores:"
    )
    return captioned_sheet(title, tiles, captions, columns=2 * _PAIRS_A_ROW)


def first_matches(embeddings: Tensor, query: Side, gallery: Side) -> tuple[Tensor, Tensor]:
    """Each query's rank of its first match, from 1, and that match's lead over the best wrong image.

    As in the metrics, a wrong image that ties with the match stands before it.
    """
    candidates, step = embeddings[gallery.rows], max(1, _CHUNK_SCORES // len(gallery.rows))
    ranks, leads = [], []
    for places in torch.arange(len(query.rows)).split(step):
        scores, is_match = _search(embeddings, query.take(places), gallery, candidates)
        best = scores.where(is_match, -math.inf).amax(1)
        wrong = scores.masked_fill_(is_match, -math.inf)
        ranks.append((wrong >= best[:, None]).sum(1) + 1)
        leads.append(best - wrong.amax(1))
    return torch.cat(ranks), torch.cat(leads)


def query_sheet(parts: Sequence[Part], retrieval: Retrieval, embeddings: Tensor, count: int) -> Image:
    """Draw a row for each of the queries whose first match ranks lowest: itself, its results, that match."""
    embeddings = embeddings.cpu()
    query, gallery = retrieval.scored_sides(embeddings)
    ranks, leads = first_matches(embeddings, query, gallery)
    worst = torch.from_numpy(np.lexsort((leads.numpy(), -ranks.numpy()))[:count])
    candidates, tiles, captions = embeddings[gallery.rows], [], []
    for place in worst.split(1):
        (scores,), (is_match,) = _search(embeddings, query.take(place), gallery, candidates)
        order = np.lexsort((is_match.numpy(), -scores.numpy()))[: int(scores.isfinite().sum())]
        first = int(is_match.numpy()[order].argmax())
        cells = [(int(query.rows[place]), "Query")]
        for rank in [*range(min(_RESULTS, len(order))), *([first] if first >= _RESULTS else [])]:
            found, outcome = order[rank], "MATCH" if is_match[order[rank]] else "wrong"
            heading = f"{rank + 1:,}. {outcome}, {format_cosine(float(scores[found]))}"
            cells.append((int(gallery.rows[found]), heading))
        blanks = _RESULTS + 2 - len(cells)
        tiles += [*(_pixels(parts, row) for row, _ in cells), *[None] * blanks]
        captions += [
            *([heading, *name_lines(retrieval.names[row])] for row, heading in cells),
            *[[]] * blanks,
        ]
    title = (
        f"{int((ranks > 1).sum()):,} of {len(ranks):,} queries find a wrong image first. "
        f"The worst {len(worst)}, with their nearest images and their first match:"
    )
    return captioned_sheet(title, tiles, captions, columns=_RESULTS + 2)


def _search(embeddings: Tensor, query: Side, gallery: Side, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The scores ``[Q, G]``, which are −∞ for a query's own view, and which images are its matches."""
    is_ignored = query.views[:, None] == gallery.views
    scores = (embeddings[query.rows] @ candidates.T).masked_fill_(is_ignored, -math.inf)
    return scores, (query.labels[:, None] == gallery.labels) & ~is_ignored


def _pixels(parts: Sequence[Part], row: int) -> np.ndarray | None:
    """The image that was embedded into ``row``, unless no image can be read any more."""
    part = next(part for part in parts if (part.rows == row).any())
    return next(iter(part.images.pixels_at([int((part.rows == row).nonzero()[0])]).numpy()), None)
