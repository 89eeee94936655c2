"""Rank-k accuracy and mean average precision of a gallery search, as re-identification reports them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torchmetrics.utilities import dim_zero_cat, rank_zero_warn

from .._compat.torchmetrics import GatheredMetric

_GALLERY, _QUERY, _BOTH = range(3)
_CHUNK_SCORES = 1 << 22


class RetrievalMetrics(GatheredMetric):
    """Rank-k accuracy (CMC) and mAP of searching a gallery by cosine similarity, as on Market-1501.

    A query's matches are the gallery's images of its label. Those from its own camera are not ranked, nor
    are junk images, which have a negative label. A query with no match is left out. The embeddings are kept
    in float32, and about 4 million scores exist at a time.

    Args:
        ranks: Each k for which ``rank_k`` is given.
        kwargs: Options of :class:`torchmetrics.Metric`.
    """

    _state_dtypes: ClassVar = {
        "embeddings": torch.float32,  # flattened, so that a rank with no images need not know their width
        "labels": torch.int64,
        "roles": torch.uint8,
        "cameras": torch.int64,
        "index": torch.int64,
    }

    embeddings: list[Tensor]
    labels: list[Tensor]

    def __init__(self, ranks: int | Sequence[int] = (1, 5, 10), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        given = np.atleast_1d(np.asarray(ranks))
        if given.ndim > 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 1)):
            raise ValueError(f"ranks must be whole numbers from 1 up, such as (1, 5), but are {ranks!r}.")
        self.ranks = tuple(given.tolist())

    def update(
        self,
        embeddings: Tensor,
        labels: Tensor,
        is_query: bool | Tensor | None = None,
        cameras: Tensor | None = None,
        index: Tensor | None = None,
    ) -> None:
        """Add images.

        Args:
            embeddings: ``[N, D]``, normalised or not.
            labels: Each image's identity, ``[N]``; negative for junk.
            is_query: True for queries and False for the gallery, for the whole batch or as ``[N]``.
                With None each image is both, and searches all the others.
            cameras: Optionally each image's camera, ``[N]``.
            index: Optionally each image's position among the queries or in the gallery, ``[N]``. With it
                an image that a ``DistributedSampler`` repeats counts once.
        """
        embeddings = self._checked_embeddings(embeddings)
        states = (
            normalize(embeddings).flatten(),
            _integers("labels", labels, embeddings),
            _roles(is_query, embeddings),
            _integers("cameras", cameras, embeddings),
            _integers("index", index, embeddings),
        )
        for name, state in zip(self._state_dtypes, states, strict=True):
            getattr(self, name).append(state)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Add images, and evaluate them on their own."""
        embeddings, *columns = self._add_batch(*args, **kwargs)
        return self._evaluate([embeddings], *columns)

    def compute(self) -> dict[str, Tensor]:
        """Evaluate the images of every batch and rank.

        Returns:
            ``map`` and each ``rank_k``, from 0 to 1, and ``num_queries``: how many had a match.
            If none had, the others are NaN.
        """
        if len(self.labels) == 0:
            raise ValueError("RetrievalMetrics has no images. Call update() before compute().")
        batches = self.embeddings if isinstance(self.embeddings, list) else [self.embeddings]
        columns = (dim_zero_cat(getattr(self, name)) for name in list(self._state_dtypes)[1:])
        result = self._evaluate(batches, *columns)
        if not result["num_queries"]:
            rank_zero_warn(
                "RetrievalMetrics gives NaN: no query has a match in the gallery, from another camera if "
                "cameras are given. That is usual in Lightning's sanity check, which sees few batches."
            )
        return result

    def _checked_embeddings(self, embeddings: Any) -> Tensor:
        embeddings = torch.as_tensor(embeddings).detach()
        if embeddings.ndim != 2 or not embeddings.shape[1] or not embeddings.is_floating_point():
            raise ValueError(
                "embeddings must be floating point and of shape [N, D],"
                f" but are {embeddings.dtype} {list(embeddings.shape)}."
            )
        earlier = zip(self.embeddings, self.labels, strict=True)
        width = next((len(flat) // len(labels) for flat, labels in earlier if len(labels)), None)
        if width not in (None, embeddings.shape[1]):
            raise ValueError(f"embeddings have {embeddings.shape[1]} columns, but earlier ones had {width}.")
        embeddings = embeddings.float()
        if broken := int(embeddings.sum(1).isfinite().logical_not().sum()):
            raise ValueError(
                f"{broken} of {len(embeddings)} embeddings are NaN or infinite. Has training diverged?"
            )
        return embeddings

    def _evaluate(
        self, batches: list[Tensor], labels: Tensor, roles: Tensor, cameras: Tensor, index: Tensor
    ) -> dict[str, Tensor]:
        for name, column in (("cameras", cameras), ("an index", index)):
            if len(column) not in (0, len(labels)):
                raise ValueError(
                    f"only {len(column)} of {len(labels)} images have {name}. Give that for all or none."
                )
        if not len(cameras):  # each image gets its own, and so does not find itself
            cameras = torch.arange(len(labels), device=labels.device)
        kept = (labels >= 0) & _is_first(index, roles, labels)
        query, gallery = (
            (_select_rows(batches, mask), labels[mask], cameras[mask])
            for mask in (kept & (roles != _GALLERY), kept & (roles != _QUERY))
        )
        with torch.autocast(labels.device.type, enabled=False):
            first_ranks, precisions = rank_matches(query, gallery)
        result = {"map": precisions.mean()}
        result |= {f"rank_{k}": (first_ranks <= k).double().mean() for k in self.ranks}
        result["num_queries"] = torch.tensor(len(first_ranks))
        return {name: value.float().to(labels.device) for name, value in result.items()}


def rank_matches(query: Sequence[Tensor], gallery: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each query that has a match, its first one's rank from 1 and its average precision, on the CPU.

    Only a query's matches are sorted, and the rest of the gallery is counted into the gaps between them.
    An image that ties with a match stands before it, so a model that says the same of everything fails.

    Args:
        query: Embeddings ``[Q, D]``, labels ``[Q]`` and cameras ``[Q]``.
        gallery: The same of the gallery.
    """
    (gallery_embeddings, gallery_labels, gallery_cameras), size = gallery, len(gallery[0])
    first_ranks = torch.zeros(len(query[0]), dtype=torch.int64, device=gallery_labels.device)
    precisions = torch.zeros(len(query[0]), device=gallery_labels.device)
    step = max(1, _CHUNK_SCORES // max(1, size))
    for start in range(0, len(first_ranks), step):
        embeddings, labels, cameras = (column[start : start + step] for column in query)
        scores, is_match = embeddings @ gallery_embeddings.T, labels[:, None] == gallery_labels
        is_ignored = is_match & (cameras[:, None] == gallery_cameras)
        scores.masked_fill_(is_ignored, -math.inf)
        counts = is_match.logical_xor_(is_ignored).sum(1, keepdim=True)
        if not (most := int(counts.max())):
            continue
        matches = scores.where(is_match, math.inf).topk(most, largest=False).values  # rising, then padding
        gaps = torch.searchsorted(matches, scores, right=True)
        in_gap = gaps.new_zeros(len(gaps), most + 1).scatter_add_(1, gaps, gaps.new_ones(()).expand_as(gaps))
        retrieved = size - in_gap.cumsum(1)[:, :-1]  # the images that score at least as each match does
        correct = counts - torch.searchsorted(matches, matches)
        first = (retrieved - correct).gather(1, (counts - 1).clamp(min=0)) + 1
        first_ranks[start : start + step] = (first * (counts > 0))[:, 0]
        precisions[start : start + step] = (correct / retrieved.clamp(min=1)).sum(1) / counts[:, 0]
    return first_ranks[first_ranks > 0].cpu(), precisions[first_ranks > 0].cpu().double()


def _integers(name: str, values: Any, embeddings: Tensor) -> Tensor:
    """A checked int64 copy, ``[N]``. None gives an empty one."""
    if values is None and name != "labels":
        return embeddings.new_empty(0, dtype=torch.int64)
    values = torch.as_tensor(values, device=embeddings.device)
    if values.shape != embeddings.shape[:1] or values.is_floating_point() or values.dtype == torch.bool:
        raise ValueError(
            f"{name} must be {len(embeddings)} integers, one for each embedding,"
            f" but is {values.dtype} of shape {list(values.shape)}."
        )
    return values.to(torch.int64, copy=True)


def _roles(is_query: Any, embeddings: Tensor) -> Tensor:
    if is_query is None:
        return embeddings.new_full([len(embeddings)], _BOTH, dtype=torch.uint8)
    flags = torch.as_tensor(is_query, device=embeddings.device)
    if flags.shape not in ((), embeddings.shape[:1]) or ((flags != 0) & (flags != 1)).any():
        raise ValueError(
            f"is_query must be True, False or {len(embeddings)} such flags. Give cameras as cameras=..."
        )
    return flags.expand(len(embeddings)).to(torch.uint8, copy=True)


def _is_first(index: Tensor, roles: Tensor, labels: Tensor) -> Tensor:
    """Mask out the images whose role and index have come before."""
    is_first = torch.ones_like(labels, dtype=torch.bool)
    if len(index):
        keys, order = (3 * index + roles).sort(stable=True)
        is_repeat = keys[1:] == keys[:-1]
        if len(clashes := order[1:][is_repeat & (labels[order].diff() != 0)]):
            raise ValueError(
                f"index {int(index[clashes[0]])} names images of two labels."
                " It must count through the whole set, not through the batch."
            )
        is_first[order[1:]] = ~is_repeat
    return is_first


def _select_rows(batches: list[Tensor], mask: Tensor) -> Tensor:
    """The rows of flattened ``batches`` where ``mask`` is true, without joining all of them first."""
    width = max(1, sum(map(len, batches)) // max(1, len(mask)))
    rows, filled = batches[0].new_empty(int(mask.sum()), width), 0
    for batch, wanted in zip(batches, mask.split([len(flat) // width for flat in batches]), strict=True):
        places = wanted.nonzero()[:, 0]
        torch.index_select(batch.view(-1, width), 0, places, out=rows[filled : filled + len(places)])
        filled += len(places)
    return rows
