"""Search a gallery with each query: Recall@k and mean average precision."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import digamma
from torch import Tensor

from fulgurite import RetrievalMetrics

from ...data.sources.files import ImageFiles
from ...data.sources.layouts import find_images
from ...data.sources.listing import visible_entries
from ...data.sources.reid_names import camera_of, is_junk, named_by_identity
from ...data.tables.spellings import match_classes
from ...errors import UserError
from ...tracking.report import Chance, Report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrievalFiles:
    """Labelled images from ``source``. ``has_cameras`` says that their names tell who took them.

    ``digests``, ``[N]``, tell the copies of an image.
    """

    source: Path
    files: ImageFiles
    has_cameras: bool
    digests: np.ndarray | None = None

    def view(self, index: int) -> str:
        """A match from the query's own view is too easy to count: its camera, or else its very photo."""
        camera = camera_of(self.files.name(index)) if self.has_cameras else None
        if camera is not None:
            return f"camera {camera}"
        return self.files.path(index) if self.digests is None else f"photo {self.digests[index]}"

    def select(self, mask: np.ndarray) -> "RetrievalFiles":
        if mask.all():
            return self
        digests = None if self.digests is None else self.digests[mask]
        return RetrievalFiles(self.source, self.files.select(mask), self.has_cameras, digests)

    @property
    def identities(self) -> list[str]:
        """The classes' names. Beside cameras, the folder ``0002`` is the identity 2 of a file's name."""
        names = self.files.class_names
        return [str(int(name)) if self.has_cameras and name.isdecimal() else name for name in names]


def find_retrieval_files(source: Path, key: str) -> RetrievalFiles:
    """Anything that ``data.root`` may be, or one folder of images that are named by identity and camera."""
    entries = visible_entries(source) if source.is_dir() else []
    named = named_by_identity(source, (entry.name for entry in entries))
    files = find_images(source) if named is None else named
    if not len(files):
        raise UserError(
            f"{key}={source} holds no labelled images.\nGive a folder for each identity or product, a list "
            "of 'path label' lines, or names with identity and camera, such as 0002_c1_0451.jpg."
        )
    names = [files.name(index) for index in range(len(files))]
    has_cameras = 2 * sum(camera_of(name) is not None for name in names) > len(names)  # one may fit by chance
    if has_cameras and (junk := np.array([is_junk(name) for name in names])).any():
        files = files.select(~junk)
    return RetrievalFiles(source, files, has_cameras)


class Side(NamedTuple):
    """Each image's row of the embeddings, its label and its view (camera or file), all int64 ``[N]``."""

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
    names: Sequence[str] = ()  # of each row's image

    @classmethod
    def of(
        cls,
        query: RetrievalFiles,
        in_query: list[int],
        gallery: RetrievalFiles,
        in_gallery: list[int],
        start: int,
    ) -> "Retrieval":
        """Of the readable images. The gallery's embeddings begin at row ``start``, the queries' at 0."""
        classes: dict[str, int] = {}
        views: dict[tuple[int, str], int] = {}

        gallery_names, own_names = gallery.identities, query.identities
        places = match_classes(own_names, gallery_names, query.source)
        query_names = [
            own if i is None else gallery_names[i] for own, i in zip(own_names, places, strict=True)
        ]

        def side(source: RetrievalFiles, names: list[str], readable: list[int], first_row: int) -> Side:
            numbers = [classes.setdefault(name, len(classes)) for name in names]
            labels = [numbers[label] for label in source.files.labels[readable].tolist()]
            seen = zip(labels, map(source.view, readable), strict=True)
            columns = (labels, [views.setdefault(view, len(views)) for view in seen])
            rows = torch.arange(len(readable)) + first_row
            return Side(rows, *(torch.tensor(column, dtype=torch.int64) for column in columns))

        queries = side(query, query_names, in_query, 0)
        candidates = side(gallery, gallery_names, in_gallery, start)
        has_match = _count_matches(queries, candidates)[0] > 0
        if not has_match.any():
            raise UserError(
                f"No image of {query.source} has a match in {gallery.source}.\n"
                "A match is another image under the same folder name or label, from another camera if named."
            )
        if not has_match.all():
            example = query.files.path(in_query[int(has_match.int().argmin())])
            log.warning(
                "Leaving out %d of %d queries, which have no match in the gallery, such as %s.",
                *(int((~has_match).sum()), len(has_match), example),
            )
        names = [*map(query.files.name, in_query[:start]), *map(gallery.files.name, in_gallery)]
        return cls(queries.take(has_match), candidates, names)

    def scored_sides(self, embeddings: Tensor) -> tuple[Side, Side]:
        """The queries and the gallery without zero rows, and without the queries that then have no match."""
        embedded = embeddings.any(1).cpu()
        query, gallery = (side.take(embedded[side.rows]) for side in (self.query, self.gallery))
        return query.take(_count_matches(query, gallery)[0] > 0), gallery

    def score(self, embeddings: Tensor, ranks: Sequence[int]) -> Report:
        """Score unit ``embeddings``, ``[N, D]``. Zero rows were not embedded, and are left out."""
        query, gallery = self.scored_sides(embeddings)
        if not (count := len(query.rows)):
            return Report(lines=["No query has a match among the images that were embedded."])
        metric = RetrievalMetrics(ranks, sync_on_compute=False)
        for side in (query, gallery):
            metric.update(embeddings[side.rows], side.labels, is_query=side is query, cameras=side.views)
        result = metric.compute()
        recalls = {k: result[f"rank_{k}"].item() for k in ranks}
        metrics = {"map": result["map"].item(), **{f"recall_at_{k}": share for k, share in recalls.items()}}
        report = Report(metrics, chance=chances(query, gallery, ranks))
        parts = [f"mAP {report.beside_chance('map')}"]
        parts += [f"Recall@{k} {report.beside_chance(f'recall_at_{k}')}" for k in recalls]
        report.lines = [f"{count:,} queries in a gallery of {len(gallery.rows):,}: {', '.join(parts)}"]
        return report


def _count_matches(query: Side, gallery: Side) -> tuple[Tensor, Tensor]:
    """For each query, its matches in the gallery, and the images of its own view, which are ignored."""
    same_label, ignored = (
        of_gallery.bincount(minlength=max(of_query.tolist(), default=0) + 1)[of_query]
        for of_query, of_gallery in ((query.labels, gallery.labels), (query.views, gallery.views))
    )
    return same_label - ignored, ignored


def chances(query: Side, gallery: Side, ranks: Sequence[int]) -> dict[str, Chance]:
    """What a gallery in random order gives on average."""
    matches, ignored = (counts.numpy() for counts in _count_matches(query, gallery))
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
