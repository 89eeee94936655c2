"""Validation sets: their images, and the protocol that scores their embeddings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.loading.image_sets import ImageSet
from ...data.sources.files import ImageFiles
from ...data.splits.digests import is_sampled
from ...data.splits.overlap import HashedImages, Overlap
from ..verification import Verification, linked_people
from .bins import Bin
from .ijb import Ijb, TemplatePairs, pooling_weights
from .retrieval import Retrieval, RetrievalFiles

log = logging.getLogger(__name__)

Load = Callable[[ImageFiles], tuple[ImageSet, list[int]]]  # as ImageData.load_checked


class Part(NamedTuple):
    """Image i of ``images`` adds its raw embedding, times ``weights[i]``, to row ``rows[i]`` of its set."""

    images: ImageSet
    rows: Tensor
    weights: Tensor

    @classmethod
    def plain(cls, images: ImageSet, first_row: int = 0) -> "Part":
        return cls(images, torch.arange(len(images)) + first_row, torch.ones(len(images)))


@dataclass(frozen=True)
class ValidationSet:
    """Images and their protocol. ``name`` prefixes its metrics; the run's own pairs and retrieval have none.

    The metrics of a set that ``is_trained_on`` are reported apart, and choose no checkpoint.
    """

    name: str
    protocol: Verification | TemplatePairs | Retrieval
    parts: list[Part]
    is_trained_on: bool = False

    @property
    def rows(self) -> int:
        return max(int(part.rows.max()) + 1 for part in self.parts)

    def describe(self) -> str:
        protocol, images = self.protocol, sum(len(part.images) for part in self.parts)
        if isinstance(protocol, Retrieval):
            sizes = f"{len(protocol.query.rows):,} queries in a gallery of {len(protocol.gallery.rows):,}"
        elif self.name:
            sizes = f"{self.name} ({len(protocol.pairs):,} pairs)"
        else:
            sizes = f"{len(protocol.pairs):,} pairs, from {images:,} images"
        return f"{sizes} of the training set" if self.is_trained_on else sizes


def bin_set(content: Bin, load: Load, overlap: Overlap) -> list[ValidationSet]:
    """The pairs of a verification ``.bin``."""
    files = content.images
    linked = linked_people(files, content.pairs[content.same])
    people = replace(HashedImages.read(files, overlap.workers), files=linked)
    masks = overlap.separate(people, files.file, by_identity=True, is_published=True)
    overlap.hash_validation(content.pairs, content.same)
    images, readable = load(files)
    pairs, same = _readable_pairs(readable, len(files), content.pairs, content.same, files.file)
    verification = Verification([files.name(index) for index in readable], None, pairs.long(), same)
    verification.require_both_outcomes(files.file)
    return [ValidationSet(files.file.stem, verification, [Part.plain(images)], bool(masks.train_set[0]))]


def ijb_set(ijb: Ijb, load: Load, overlap: Overlap) -> list[ValidationSet]:
    """The template pairs of IJB-B or IJB-C."""
    overlap.hash_validation(ijb.templates, ijb.pairs, ijb.same)
    images, readable = load(ijb.images)
    present, rows = np.unique(ijb.templates[readable], return_inverse=True)
    weights = pooling_weights(rows, ijb.media[readable], ijb.scores[readable])
    pairs, same = _readable_pairs(present, int(ijb.templates.max()) + 1, ijb.pairs, ijb.same, ijb.pair_list)
    protocol = TemplatePairs(pairs, same)
    protocol.require_both_outcomes(ijb.pair_list)
    part = Part(images, torch.from_numpy(rows), torch.from_numpy(weights))
    return [ValidationSet(ijb.name, protocol, [part])]


def retrieval_set(
    query: RetrievalFiles, gallery: RetrievalFiles, load: Load, overlap: Overlap
) -> list[ValidationSet]:
    """Queries that are trained on are scored apart. A gallery may be the training set, as a catalogue is."""
    queries = HashedImages.read(query.files, overlap.workers)
    overlap.leave_out_identities(queries, query.source)
    masks = overlap.separate(queries, query.source)
    candidates = queries if gallery is query else HashedImages.read(gallery.files, overlap.workers)
    overlap.hash_validation(query.files.labels, candidates.digests)
    if not (is_sampled(query.files) or is_sampled(gallery.files)):
        query = replace(query, digests=queries.originals)
        gallery = query if candidates is queries else replace(gallery, digests=candidates.originals)
    return [
        _retrieval_set(query.select(mask), gallery, load, apart)
        for mask, apart in ((masks.val, False), (masks.train_set, True))
        if mask.any()
    ]


def _retrieval_set(
    query: RetrievalFiles, gallery: RetrievalFiles, load: Load, is_trained_on: bool
) -> ValidationSet:
    """Where both are one folder, its images are embedded once."""
    images, in_query = load(query.files)
    parts, in_gallery, first_row = [Part.plain(images)], in_query, 0
    if gallery is not query:
        images, in_gallery = load(gallery.files)
        parts.append(Part.plain(images, first_row := len(in_query)))
    retrieval = Retrieval.of(query, in_query, gallery, in_gallery, first_row)
    return ValidationSet("", retrieval, parts, is_trained_on)


def _readable_pairs(
    kept: np.ndarray | list[int], count: int, pairs: np.ndarray, same: np.ndarray, source: Path
) -> tuple[Tensor, Tensor]:
    """The pairs whose images are both ``kept``, out of ``count``, as indices into ``kept``."""
    if len(kept) < count:
        place = np.full(count, -1, pairs.dtype)
        place[kept] = np.arange(len(kept))
        pairs = place[pairs]
        if not (usable := (pairs >= 0).all(1)).all():
            log.warning(
                "Dropping %d of the %d pairs of %s, for want of a skipped image. "
                "Its figures are no longer those of the published set.",
                *((~usable).sum(), len(usable), source),
            )
        pairs, same = pairs[usable], same[usable]
    return torch.from_numpy(pairs), torch.from_numpy(same)
