"""The centres' gradient as the factors that backward passes leave, and its chunks for an optimizer."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import margin_softmax as kernels
from .. import zero_grad
from ..loss_scale import Gauge
from .chunk_loop import FusedWalk, Rows, Walk, padded_units

_LEDGERS: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()


class Factors(NamedTuple):
    """One backward pass's share of the gradient.

    Attributes:
        walk: Has the terms, or can compute them again.
        pushes: What they multiply.
        targets: The row of each of ``target_gradients``; negative for none.
        target_gradients: For the centres themselves, not their unit rows.
    """

    walk: Walk
    pushes: Tensor
    targets: Tensor
    target_gradients: Tensor


class Ledger:
    """Stands between a head and the optimizer that owns it. While it lives, the head forms no gradient.

    Attributes:
        params: The optimizer's first group: the centres and, while factors are pending, the gauge's stand-in,
            by which a loss scaler finds those.
    """

    def __init__(self, centers: Tensor, sharded: bool) -> None:
        self.centers, self.pending = centers, list[Factors]()
        self.params = [centers]
        self.gauge = Gauge(self.params, sharded)
        self._units: Tensor | None = None
        self._stamp: tuple[int, int] | None = None
        self._version = centers._version  # when the first of the pending factors came
        _LEDGERS[id(centers)] = self

    @staticmethod
    def of(centers: Tensor) -> "Ledger | None":
        return _LEDGERS.get(id(centers))

    @staticmethod
    def waiting() -> set[int]:
        """The ids of the centres that have factors pending."""
        return {key for key, ledger in _LEDGERS.items() if ledger.pending}

    def release(self) -> None:
        if Ledger.of(self.centers) is self:
            del _LEDGERS[id(self.centers)]
        self.clear()
        self._units = self._stamp = None

    def units(self) -> Tensor | None:
        """The float16 unit centres. A step leaves them behind, which saves the forward pass a reading.

        Autograd's version tells of most other changes. Those made through ``.data`` are spot-checked for.
        """
        if not self.centers.is_contiguous():
            return None
        if self.kept_units() is not None:
            kernels.normalize.refresh(self.centers, self._units)  # type: ignore[arg-type]
        else:
            self._units = None  # first, so that the new ones take their memory
            self._units = padded_units(self.centers, torch.float16)
            self._stamp = self.centers._version, self.centers.data_ptr()
        return self._units

    def kept_units(self) -> Tensor | None:
        return self._units if self._stamp == (self.centers._version, self.centers.data_ptr()) else None

    def note_step(self, *, with_units: bool) -> None:
        """Tell autograd that the centres have changed, and note whether the kept units followed."""
        torch.autograd.graph.increment_version(self.centers)
        self._stamp = (self.centers._version, self.centers.data_ptr()) if with_units else None

    def before_forward(self) -> None:
        """Under accumulation only the last batch keeps its terms, so memory does not grow with them."""
        for factors in self.pending[-1:]:
            factors.walk.terms = None

    def add(self, factors: Factors, accumulator: Any) -> None:
        """Note a backward pass, unless it leaves out the centres, whose node is ``accumulator``."""
        try:
            if not torch._C._will_engine_execute_node(accumulator):
                return
        except RuntimeError:
            raise RuntimeError(
                "autograd.grad cannot give the gradient of centres that a CenterSGD or CenterAdamW owns. "
                "Use fulgurite.functional.margin_softmax_loss for that."
            ) from None
        if self.gauge.inverse_scale is not None:  # a scaler has judged the earlier ones, and skipped the step
            self.clear()
        if not self.pending:
            self._version = self.centers._version
            zero_grad.watch(self.centers, self.clear)
        self.pending.append(factors)
        self.gauge.watch(factors.pushes, factors.target_gradients)

    def clear(self) -> None:
        if self.pending and Ledger.of(self.centers) in (self, None):  # or a newer one is watching
            zero_grad.unwatch(self.centers)
        self.pending = []
        self.gauge.clear()

    def take(self, *, all_rows: bool) -> "Gradient | None":
        """Hand over what is pending, freed of the loss scale, and forget it."""
        pending, factor = self.pending, self.gauge.inverse_scale
        self.clear()
        if pending and self.centers._version != self._version:
            raise RuntimeError(
                "The centres were changed between backward() and step(), which forms their gradient from "
                "them. Change them after step(), or give them to one of torch's optimizers."
            )
        if factor is not None:
            pending = [
                each._replace(pushes=each.pushes * factor, target_gradients=each.target_gradients * factor)
                for each in pending
            ]
        return Gradient(pending, all_rows) if pending else None


class Gradient:
    """The sum of some factors, over every row that any of them reaches or, with ``all_rows``, over all."""

    def __init__(self, parts: list[Factors], all_rows: bool) -> None:
        walks = [part.walk for part in parts]
        self.parts, self.rows = parts, walks[0].rows
        samples = [walk.rows.index for walk in walks if walk.rows.index is not None]
        if all_rows or len(samples) < len(walks):
            self.rows = Rows(self.rows.centers, self.rows.group)
        elif len(samples) > 1:
            self.rows = self.rows._replace(index=torch.cat(samples).unique())
        step = min([walk.step for walk in walks])
        self._walks = [walk.over(self.rows, step) for walk in walks]
        self.is_fused = all(isinstance(walk, FusedWalk) for walk in walks)

    def chunks(self) -> list[slice]:
        return self._walks[0].chunks()

    def for_units(self, chunk: slice) -> Tensor:
        """The rivals' part of the gradient for a chunk's unit centres, padded. Fused walks only."""
        total = None
        for part, walk in zip(self.parts, self._walks, strict=True):
            gradient = self._own_rows(walk.unit_gradient(chunk, part.pushes), part, chunk)
            total = gradient if total is None else total.float().add_(gradient)
        assert total is not None
        return total

    def for_centers(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk, and the whole gradient for its centres."""
        centers, places = self.rows.centers, [self.rows.places(part.targets) for part in self.parts]
        for chunk in self.chunks():
            total = None
            for part, walk, targets in zip(self.parts, self._walks, places, strict=True):
                gradient = centers.new_empty(chunk.stop - chunk.start, centers.shape[1])
                walk.write_gradient(chunk, part.pushes, gradient)
                walk.add_to_targets(
                    self._own_rows(gradient, part, chunk), part.target_gradients, targets - chunk.start
                )
                total = gradient if total is None else total.add_(gradient)
            assert total is not None
            yield chunk, total

    def _own_rows(self, gradient: Tensor, part: Factors, chunk: slice) -> Tensor:
        """Zero, in place, the rows that were not in this part's sample."""
        sample, index = part.walk.rows.index, self.rows.index
        if sample is not None and sample is not index:
            rows = (
                torch.arange(chunk.start, chunk.stop, device=sample.device) if index is None else index[chunk]
            )
            nearest = sample[torch.searchsorted(sample, rows).clamp_max(len(sample) - 1)]
            gradient[: len(rows)].masked_fill_((nearest != rows)[:, None], 0)
        return gradient
