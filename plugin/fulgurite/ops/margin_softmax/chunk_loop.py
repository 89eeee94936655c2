"""A batch against the class centres, chunk by chunk: the rival terms, and the gradient that they leave.

A term is exp(scale · (cosine − peak)), and a sample's rivals are all classes but its own. The gradient for
the unit centres is the product of two factors: the terms ``[B, C]``, transposed, and the *pushes* ``[B, D]``,
which are the unit embeddings times what each sample's loss gains from a term.
"""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...kernels import margin_softmax as kernels
from ...kernels.tiling import DEPTH_TILE, TILE, round_up
from .normalize import normalize, row_norms

_BYTES_A_CHUNK = 2**28  # of each scratch buffer
_FEW_BYTES = 2**31  # terms up to this size are kept for backward, however small the centres
_LARGEST_SAFE_SCALE = 64  # exp(±64) and its sums fit float32; above, terms need a peak


class Rows(NamedTuple):
    """The centres that a loss runs over.

    Attributes:
        centers: All of this rank's, ``[C · group, D]``.
        group: Consecutive rows that make a class, of which the nearest counts.
        index: The sampled rows, sorted; None for all.
        units: All unit rows in float16, padded, if they are at hand.
    """

    centers: Tensor
    group: int = 1
    index: Tensor | None = None  # type: ignore[assignment]
    units: Tensor | None = None

    @property
    def size(self) -> int:
        return (self.centers if self.index is None else self.index).shape[0]

    def take(self, chunk: slice, source: Tensor | None = None) -> Tensor:
        """A chunk of the centres, or of a ``source`` shaped like them: a view, unless they are sampled."""
        source = self.centers if source is None else source
        if self.index is not None:
            return source[self.index[chunk]]
        return source if chunk.stop - chunk.start == source.shape[0] else source[chunk]

    def places(self, rows: Tensor) -> Tensor:
        """Where rows of ``centers`` stand among these. Negative ones, and those past the end, stay so."""
        return rows if self.index is None else torch.searchsorted(self.index, rows).where(rows >= 0, -1)


class Walk:
    """The plain-torch walk.

    Args:
        unit: The unit embeddings, ``[B, D]``, in the dtype of the arithmetic.
        labels: ``[B]``. A negative one has no rivals, and one past the last class has all.
        rows: The centres.
        scale: Multiplies the cosines.
        peaks: ``[B]``, which :meth:`sums` fills in; empty for 0.
        terms: Room in which :meth:`sums` keeps the terms; with none, they are computed again.
    """

    def __init__(
        self,
        unit: Tensor,
        labels: Tensor,
        rows: Rows,
        scale: float,
        peaks: Tensor,
        terms: Tensor | None = None,
    ) -> None:
        self.unit, self.labels, self.scale = unit, labels, scale
        self.peaks = peaks if peaks.numel() else None
        self.terms = terms if terms is not None and terms.numel() else None
        whole = TILE * rows.group
        row_bytes = max(labels.shape[0], unit.shape[1], DEPTH_TILE) * unit.element_size()
        self.step = max(_BYTES_A_CHUNK // row_bytes // whole, 1) * whole
        if rows.size * row_bytes <= 2 * _BYTES_A_CHUNK:  # a second chunk's launches would cost too much
            self.step = round_up(rows.size, whole)
        self._aim_at(rows)

    def _aim_at(self, rows: Rows) -> None:
        self.rows = rows
        sampled = rows.index is not None
        self._places = rows.places(self.labels * rows.group) // rows.group if sampled else self.labels

    def over(self, rows: Rows, step: int) -> Self:
        """The same batch against more rows, or in other chunks."""
        if rows.index is self.rows.index and step == self.step:
            return self
        walk = copy.copy(self)
        walk.terms, walk.step = None, step
        walk._aim_at(rows)
        return walk

    def keeping(self, terms: Tensor) -> Self:
        """A copy that holds the terms which :meth:`sums` left in that room."""
        walk = copy.copy(self)
        walk.terms = terms if terms.numel() else None
        return walk

    def chunks(self) -> list[slice]:
        size = self.rows.size
        return [slice(start, min(start + self.step, size)) for start in range(0, size, self.step)]

    def sums(self, with_pulls: bool) -> tuple[Tensor, Tensor | None]:
        """Sum each sample's terms, in parts ``[n, B]``, and the unit centres weighted by them, ``[B, D]``."""
        if self.peaks is not None:
            self.peaks.fill_(-1)
            for chunk in self.chunks():
                self.peaks.clamp_min_(self._nearest(chunk))
        totals = pulls = None
        for chunk in self.chunks():
            total, pull = self._sums(chunk, with_pulls)
            totals = total if totals is None else totals.add_(total)
            pulls = pull if pulls is None or pull is None else pulls.to(total.dtype).add_(pull)
        assert totals is not None
        return totals, pulls

    def unit_gradient(self, chunk: slice, pushes: Tensor) -> Tensor:
        """The gradient for a chunk's unit centres. It may be padded."""
        return _product(self._terms(chunk, self._units(chunk)).T, pushes)

    def write_gradient(self, chunk: slice, pushes: Tensor, output: Tensor) -> None:
        """Write the gradient for the chunk's centres themselves."""
        centers = self.rows.take(chunk).to(self.unit.dtype)
        units, gradient = normalize(centers), self.unit_gradient(chunk, pushes)
        gradient -= units * (gradient * units).sum(1, keepdim=True)
        output.copy_(gradient / row_norms(centers))

    def add_to_targets(self, output: Tensor, gradients: Tensor, places: Tensor) -> None:
        """Add each row of ``gradients`` at its place in ``output``, if it has one."""
        inside = (places >= 0) & (places < output.shape[0])
        gradients = gradients.where(inside[:, None], 0).to(output.dtype)
        output.index_put_((places.where(inside, 0),), gradients, accumulate=True)

    def _units(self, chunk: slice) -> Tensor:
        return normalize(self.rows.take(chunk).to(self.unit.dtype))

    def _cosines(self, chunk: slice, units: Tensor) -> Tensor:
        """``[B, classes, group]``, with −∞ where there is no rival."""
        group, places = self.rows.group, self._places[:, None]
        classes = torch.arange(chunk.start // group, chunk.stop // group, device=units.device)
        cosines = _product(self.unit, units.T).unflatten(1, (len(classes), group))
        return cosines.masked_fill_(((classes == places) | (places < 0))[..., None], -torch.inf)

    def _nearest(self, chunk: slice) -> Tensor:
        return self._cosines(chunk, self._units(chunk)).amax((1, 2))

    def _terms(self, chunk: slice, units: Tensor) -> Tensor:
        assert self.peaks is not None
        cosines = self._cosines(chunk, units)
        best, nearest = cosines.max(2, keepdim=True)
        terms = best.sub_(self.peaks[:, None, None]).mul_(self.scale).exp_()
        return cosines.zero_().scatter_(2, nearest, terms).flatten(1)

    def _sums(self, chunk: slice, with_pulls: bool) -> tuple[Tensor, Tensor | None]:
        units = self._units(chunk)
        terms = self._terms(chunk, units)
        return terms.sum(1)[None], _product(terms, units) if with_pulls else None


class FusedWalk(Walk):
    """The walk in kernels, with ``unit`` and the pushes padded as :func:`padded_units` does it.

    In reduced precision the cosines come from float16 unit rows, whose 11 bits matter once multiplied by
    the scale. The terms need range instead, so they and what they multiply are bfloat16.
    """

    def unit_gradient(self, chunk: slice, pushes: Tensor) -> Tensor:
        terms = self._block(chunk)
        if self.terms is None:
            self._rivals(chunk, self._units(chunk), peaks=self.peaks, terms=terms)
        return _product(terms.T, pushes.to(terms.dtype))

    def write_gradient(self, chunk: slice, pushes: Tensor, output: Tensor) -> None:
        kernels.normalize.normalize_backward(self.rows.take(chunk), self.unit_gradient(chunk, pushes), output)

    def add_to_targets(self, output: Tensor, gradients: Tensor, places: Tensor) -> None:
        kernels.target.add_to_targets(output, gradients, places)

    def _units(self, chunk: slice) -> Tensor:
        if self.rows.units is None:
            return padded_units(self.rows.take(chunk), self.unit.dtype)
        return self.rows.take(slice(chunk.start, round_up(chunk.stop, TILE)), self.rows.units)

    def _block(self, chunk: slice) -> Tensor:
        """Room for a chunk's terms. Those that are kept lie one such block after another."""
        samples, stop = self.labels.shape[0], round_up(chunk.stop, TILE)
        if self.terms is None:
            single = self.unit.dtype == torch.float32
            return self.unit.new_empty(samples, stop - chunk.start, dtype=None if single else torch.bfloat16)
        if self.terms.shape[1] == stop - chunk.start:
            return self.terms
        return self.terms.view(-1)[samples * chunk.start : samples * stop].view(samples, -1)

    def _rivals(self, chunk: slice, units: Tensor, **options: Tensor | None) -> Tensor:
        rivals, group = kernels.negatives.rivals, self.rows.group
        return rivals(self.unit, units, self._places, chunk, self.scale, group, **options)

    def _nearest(self, chunk: slice) -> Tensor:
        return self._rivals(chunk, self._units(chunk)).amax(0)

    def _sums(self, chunk: slice, with_pulls: bool) -> tuple[Tensor, Tensor | None]:
        units, terms = self._units(chunk), self._block(chunk)
        total = self._rivals(chunk, units, peaks=self.peaks, terms=terms)
        product = _product if units.dtype == terms.dtype else kernels.embedding_grad.pulls
        return total, product(terms, units) if with_pulls else None


def padded_units(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Unit rows, with zeros up to whole tiles of the kernels."""
    units = rows.new_empty(round_up(rows.shape[0], TILE), round_up(rows.shape[1], DEPTH_TILE), dtype=dtype)
    kernels.normalize.normalize(rows, units)
    return units


def blank_peaks_and_terms(embeddings: Tensor, size: int, scale: float, keep: bool) -> tuple[Tensor, Tensor]:
    """Allocate what a fused walk over ``size`` rows fills in; what it can do without is empty.

    With ``keep``, the terms get room unless they would outgrow both 2 GiB and the centres.
    """
    (samples, width), size = embeddings.shape, round_up(size, TILE)
    keep = keep and (samples <= 2 * width or 2 * samples * size <= _FEW_BYTES)
    return (
        embeddings.new_empty(samples if scale > _LARGEST_SAFE_SCALE else 0, dtype=torch.float32),
        embeddings.new_empty(samples, size if keep else 0, dtype=torch.bfloat16),
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the operands' own dtype: ``out=`` keeps autocast from changing it."""
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))
