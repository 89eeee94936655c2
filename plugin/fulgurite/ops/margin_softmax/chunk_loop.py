"""A batch against the class centres, a chunk of classes at a time: the negatives' sums and gradients."""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...kernels import margin_softmax as kernels
from ...kernels.tiling import DIM_TILE, TILE, round_up
from .normalize import normalize, row_norms

_CHUNK_BYTES = 2**28  # of each scratch buffer
_ALWAYS_SAVED_BYTES = 2**31  # exp_logits up to this size are saved for backward, however small the centres
_MAX_UNSHIFTED_SCALE = 64  # exp(±64) and its sums fit float32; above, row_max is subtracted


class CenterRows(NamedTuple):
    """The centres that a loss runs over.

    Attributes:
        centers: All of this rank's, ``[C · sub_centers, D]``.
        sub_centers: Consecutive rows that make a class, of which the nearest counts.
        index: The sampled rows, sorted; None for all.
        normalized: All normalised rows in float16, padded, if they are at hand.
    """

    centers: Tensor
    sub_centers: int = 1
    index: Tensor | None = None  # type: ignore[assignment]
    normalized: Tensor | None = None

    @property
    def size(self) -> int:
        return (self.centers if self.index is None else self.index).shape[0]

    def take(self, chunk: slice, source: Tensor | None = None) -> Tensor:
        """A chunk of the centres, or of a ``source`` shaped like them: a view, unless they are sampled."""
        source = self.centers if source is None else source
        if self.index is not None:
            return source[self.index[chunk]]
        return source if chunk.stop - chunk.start == source.shape[0] else source[chunk]

    def positions(self, rows: Tensor) -> Tensor:
        """Where rows of ``centers`` stand among these. Negative ones, and those past the end, stay so."""
        return rows if self.index is None else torch.searchsorted(self.index, rows).where(rows >= 0, -1)


class ChunkLoop:
    """The loop over chunks of classes, in plain torch.

    Args:
        embeddings: Normalised, ``[B, D]``, in the dtype of the arithmetic.
        labels: ``[B]``. A negative label has no negatives, and one past the last class has all classes.
        rows: The centres.
        scale: Multiplies the cosines.
        row_max: ``[B]``, which :meth:`sums` fills in; None or empty for 0.
        exp_logits: A buffer in which :meth:`sums` saves them; with none, they are computed again.
    """

    def __init__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        rows: CenterRows,
        scale: float,
        row_max: Tensor | None,
        exp_logits: Tensor | None = None,
    ) -> None:
        self.embeddings, self.labels, self.scale = embeddings, labels, scale
        self.row_max = row_max if row_max is not None and row_max.numel() else None
        self.exp_logits = exp_logits if exp_logits is not None and exp_logits.numel() else None
        row_bytes = max(labels.numel(), embeddings.shape[1], DIM_TILE) * embeddings.element_size()
        self._set_rows(rows, _chunk_size(rows.size, row_bytes, TILE * rows.sub_centers, _CHUNK_BYTES))

    def _set_rows(self, rows: CenterRows, chunk_size: int) -> None:
        self.rows, self._positions = rows, self.labels
        self.chunk_size, self.chunks = chunk_size, _chunks(rows.size, chunk_size)
        if rows.index is not None:
            self._positions = rows.positions(self.labels * rows.sub_centers) // rows.sub_centers

    def over(self, rows: CenterRows, chunk_size: int) -> Self:
        """The same batch against more rows, or in other chunks."""
        if rows.index is self.rows.index and chunk_size == self.chunk_size:
            return self
        loop = self.with_exp_logits(None)
        loop._set_rows(rows, chunk_size)
        return loop

    def with_exp_logits(self, exp_logits: Tensor | None) -> Self:
        """Give a copy that holds the ``exp_logits`` which :meth:`sums` saved."""
        loop = object.__new__(type(self))  # several times as quick as copy.copy
        loop.__dict__.update(self.__dict__)
        loop.exp_logits = exp_logits if exp_logits is not None and exp_logits.numel() else None
        return loop

    def sums(self, needs_embedding_grad: bool) -> tuple[Tensor, Tensor | None]:
        """Give parts to sum: of the ``exp_sums``, ``[n, B]``, and the ``weighted_centers``, ``[m, B, D]``."""
        if self.row_max is not None:
            self.row_max.fill_(-1)
            for chunk in self.chunks:
                self.row_max.clamp_min_(self._max_cosine(chunk))
        exp_sums, weighted_centers = self._sums(self.chunks[0], needs_embedding_grad)
        for chunk in self.chunks[1:]:
            total, weighted = self._sums(chunk, needs_embedding_grad)
            exp_sums += total
            if weighted_centers is not None and weighted is not None:
                weighted_centers[0] += weighted.sum(0)
        return exp_sums, weighted_centers

    def normalized_grad(self, chunk: slice, grad_factor: Tensor) -> Tensor:
        """Give the gradient for a chunk's normalised centres. It may be padded."""
        return _matmul(self._exp_logits(chunk, self._normalized(chunk)).T, grad_factor)

    def write_gradient(self, chunk: slice, grad_factor: Tensor, output: Tensor) -> None:
        """Write the gradient for the chunk's centres themselves."""
        centers = self.rows.take(chunk).to(self.embeddings.dtype)
        normalized, gradient = normalize(centers), self.normalized_grad(chunk, grad_factor)
        gradient -= normalized * (gradient * normalized).sum(1, keepdim=True)
        output.copy_(gradient / row_norms(centers))

    def add_to_targets(self, output: Tensor, gradients: Tensor, positions: Tensor) -> None:
        """Add each row of ``gradients`` at its place in ``output``, if it has one."""
        inside = (positions >= 0) & (positions < output.shape[0])
        gradients = gradients.where(inside[:, None], 0).to(output.dtype)
        output.index_put_((positions.where(inside, 0),), gradients, accumulate=True)

    def _normalized(self, chunk: slice) -> Tensor:
        return normalize(self.rows.take(chunk).to(self.embeddings.dtype))

    def _cosines(self, chunk: slice, normalized: Tensor) -> Tensor:
        """``[B, classes, sub_centers]``, with −∞ at the target and in ignored rows."""
        sub_centers, positions = self.rows.sub_centers, self._positions[:, None]
        classes = torch.arange(chunk.start // sub_centers, chunk.stop // sub_centers, device=positions.device)
        cosines = _matmul(self.embeddings, normalized.T).unflatten(1, (len(classes), sub_centers))
        return cosines.masked_fill_(((classes == positions) | (positions < 0))[..., None], -torch.inf)

    def _max_cosine(self, chunk: slice) -> Tensor:
        return self._cosines(chunk, self._normalized(chunk)).amax((1, 2))

    def _exp_logits(self, chunk: slice, normalized: Tensor) -> Tensor:
        assert self.row_max is not None
        cosines = self._cosines(chunk, normalized)
        best, nearest = cosines.max(2, keepdim=True)
        exp_logits = best.sub_(self.row_max[:, None, None]).mul_(self.scale).exp_()
        return cosines.zero_().scatter_(2, nearest, exp_logits).flatten(1)

    def _sums(self, chunk: slice, needs_embedding_grad: bool) -> tuple[Tensor, Tensor | None]:
        normalized = self._normalized(chunk)
        exp_logits = self._exp_logits(chunk, normalized)
        weighted_centers = _matmul(exp_logits, normalized)[None] if needs_embedding_grad else None
        return exp_logits.sum(1)[None], weighted_centers


class FusedChunkLoop(ChunkLoop):
    """The loop in kernels, with ``embeddings`` and ``grad_factor`` padded as by :func:`normalize_and_pad`.

    Under autocast the cosines come from float16 rows, whose 11 bits matter once multiplied by the scale. The
    ``exp_logits`` need range instead, so they and what they multiply are bfloat16.
    """

    def chunk_exp_logits(self, chunk: slice) -> Tensor:
        """Give a chunk's padded ``exp_logits``, saved or computed again."""
        exp_logits = self._exp_logits_buffer(chunk)
        if self.exp_logits is None:
            self._launch(chunk, self._normalized(chunk), row_max=self.row_max, exp_logits=exp_logits)
        return exp_logits

    def normalized_grad(self, chunk: slice, grad_factor: Tensor) -> Tensor:
        exp_logits = self.chunk_exp_logits(chunk)
        return _matmul(exp_logits.T, grad_factor.to(exp_logits.dtype))

    def write_gradient(self, chunk: slice, grad_factor: Tensor, output: Tensor) -> None:
        centers, gradient = self.rows.take(chunk), self.normalized_grad(chunk, grad_factor)
        kernels.normalize.normalize_backward(centers, gradient, output)

    def add_to_targets(self, output: Tensor, gradients: Tensor, positions: Tensor) -> None:
        kernels.target.add_to_targets(output, gradients, positions)

    def _normalized(self, chunk: slice) -> Tensor:
        if self.rows.normalized is None:
            return normalize_and_pad(self.rows.take(chunk), self.embeddings.dtype)
        if len(self.chunks) == 1:
            return self.rows.normalized
        return self.rows.take(slice(chunk.start, round_up(chunk.stop, TILE)), self.rows.normalized)

    def _exp_logits_buffer(self, chunk: slice) -> Tensor:
        """Give the buffer for a chunk's ``exp_logits``. Saved ones lie one such block after another."""
        if self.exp_logits is not None and len(self.chunks) == 1:
            return self.exp_logits
        samples, stop = self.labels.shape[0], round_up(chunk.stop, TILE)
        if self.exp_logits is None:
            dtype = torch.float32 if self.embeddings.dtype == torch.float32 else torch.bfloat16
            return self.embeddings.new_empty(samples, stop - chunk.start, dtype=dtype)
        return self.exp_logits.view(-1)[samples * chunk.start : samples * stop].view(samples, -1)

    def _launch(self, chunk: slice, normalized: Tensor, **options: Tensor | None) -> Tensor:
        return kernels.negatives.exp_logit_sums(
            self.embeddings, normalized, self._positions, chunk, self.scale, self.rows.sub_centers, **options
        )

    def _max_cosine(self, chunk: slice) -> Tensor:
        return self._launch(chunk, self._normalized(chunk)).amax(0)

    def _sums(self, chunk: slice, needs_embedding_grad: bool) -> tuple[Tensor, Tensor | None]:
        normalized, exp_logits = self._normalized(chunk), self._exp_logits_buffer(chunk)
        total = self._launch(chunk, normalized, row_max=self.row_max, exp_logits=exp_logits)
        if not needs_embedding_grad:
            return total, None
        if normalized.dtype == exp_logits.dtype:
            return total, _matmul(exp_logits, normalized)[None]
        return total, kernels.embedding_grad.weighted_centers(exp_logits, normalized)


@functools.lru_cache(256)
def _chunk_size(size: int, row_bytes: int, multiple: int, chunk_bytes: int) -> int:
    if size * row_bytes <= 2 * chunk_bytes:  # a second chunk's launches would cost too much
        return round_up(size, multiple)
    return max(chunk_bytes // row_bytes // multiple, 1) * multiple


@functools.lru_cache(256)
def _chunks(size: int, chunk_size: int) -> tuple[slice, ...]:
    return tuple(slice(start, min(start + chunk_size, size)) for start in range(0, size, chunk_size))


def normalize_and_pad(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Normalise the rows, and pad them with zeros to whole tiles of the kernels."""
    normalized = rows.new_empty(round_up(rows.shape[0], TILE), round_up(rows.shape[1], DIM_TILE), dtype=dtype)
    kernels.normalize.normalize(rows, normalized)
    return normalized


def empty_row_max_and_exp_logits(
    embeddings: Tensor, size: int, scale: float, keep: bool
) -> tuple[Tensor, Tensor]:
    """Allocate what a fused loop over ``size`` rows fills in; what it can do without is empty."""
    row_max = embeddings.new_empty(embeddings.shape[0] if needs_row_max(scale) else 0, dtype=torch.float32)
    return row_max, empty_exp_logits(embeddings, size, keep)


def needs_row_max(scale: float) -> bool:
    return scale > _MAX_UNSHIFTED_SCALE


def empty_exp_logits(embeddings: Tensor, size: int, keep: bool) -> Tensor:
    """With ``keep``, there is room for all, unless they would outgrow both 2 GiB and the centres."""
    (samples, width), size = embeddings.shape, round_up(size, TILE)
    keep = keep and (samples <= 2 * width or 2 * samples * size <= _ALWAYS_SAVED_BYTES)
    return embeddings.new_empty(samples, size if keep else 0, dtype=torch.bfloat16)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the operands' own dtype: ``out=`` keeps autocast from changing it."""
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))
