"""What the search metrics share: collecting queries and a gallery across batches and ranks."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torchmetrics.utilities import dim_zero_cat

from .._compat.torchmetrics import GatheredMetric

_GALLERY, _QUERY, _BOTH = range(3)
_CHUNK_SCORES = 1 << 22


class SearchMetric(GatheredMetric):
    """A metric of searching a gallery with each query, by cosine similarity."""

    _state_dtypes: ClassVar = {
        "embeddings": torch.float32,  # flattened, so that a rank with no images need not know their width
        "labels": torch.int64,
        "roles": torch.uint8,
        "cameras": torch.int64,
        "index": torch.int64,
    }

    embeddings: list[Tensor]
    labels: list[Tensor]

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

    @abstractmethod
    def _measure(self, query: Sequence[Tensor], gallery: Sequence[Tensor]) -> dict[str, Tensor]:
        """Give the result. Both are embeddings, labels and cameras; only a query's label may be negative."""

    def _evaluate_all(self) -> dict[str, Tensor]:
        if len(self.labels) == 0:
            raise ValueError(f"{type(self).__name__} has no images. Call update() before compute().")
        batches = self.embeddings if isinstance(self.embeddings, list) else [self.embeddings]
        columns = (dim_zero_cat(getattr(self, name)) for name in list(self._state_dtypes)[1:])
        return self._evaluate(batches, *columns)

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
        kept = _is_first(index, roles, labels)
        query, gallery = (
            (_select_rows(batches, mask), labels[mask], cameras[mask])
            for mask in (kept & (roles != _GALLERY), kept & (roles != _QUERY) & (labels >= 0))
        )
        with torch.autocast(labels.device.type, enabled=False):
            return {name: value.to(labels.device) for name, value in self._measure(query, gallery).items()}


def scored_chunks(
    query: Sequence[Tensor], gallery: Sequence[Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a few queries' places, their scores ``[q, G]``, and which of those are of a match.

    An image of a query's own label and camera scores -inf, and is no match.
    """
    gallery_embeddings, gallery_labels, gallery_cameras = gallery
    step = max(1, _CHUNK_SCORES // max(1, len(gallery_labels)))
    for start in range(0, len(query[0]), step):
        rows = slice(start, start + step)
        embeddings, labels, cameras = (column[rows] for column in query)
        scores, is_match = embeddings @ gallery_embeddings.T, labels[:, None] == gallery_labels
        is_ignored = is_match & (cameras[:, None] == gallery_cameras)
        yield rows, scores.masked_fill_(is_ignored, -math.inf), is_match.logical_xor_(is_ignored)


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
