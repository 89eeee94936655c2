"""The centres' gradient in low-rank form, from ``backward()`` until an optimizer takes it in chunks."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.torch import tensor_version, unwatch_grad, watch_grad, will_execute_node
from ...kernels import margin_softmax as kernels
from .chunk_loop import CenterRows, ChunkLoop, FusedChunkLoop, normalize_and_pad
from .loss_scale import GradScalerProxy

_BY_CENTERS: "weakref.WeakValueDictionary[int, PendingGradients]" = weakref.WeakValueDictionary()


class LowRankGrad(NamedTuple):
    """One backward pass's gradient: ``exp_logitsᵀ @ grad_factor``, and a row for each target.

    Attributes:
        loop: Has the ``exp_logits``, or can compute them again.
        grad_factor: ``[B, D]``, contiguous. The product is the gradient for the normalised centres.
        targets: The centre that each of ``target_grads`` is for; negative for none.
        target_grads: For the centres themselves, not their normalised rows.
    """

    loop: ChunkLoop
    grad_factor: Tensor
    targets: Tensor
    target_grads: Tensor


class PendingGradients:
    """Holds a head's low-rank gradients for its optimizer. While it lives, the head forms no ``.grad``.

    Attributes:
        parts: One for each backward pass since the last step.
        params: The optimizer's first group: the centres and, while there are parts, the proxy parameter by
            which a ``GradScaler`` reaches them.
    """

    def __init__(self, centers: Tensor, sharded: bool) -> None:
        self.centers, self.parts = centers, list[LowRankGrad]()
        self.params = [centers]
        self.scaler_proxy = GradScalerProxy(self.params, sharded)
        self._normalized: Tensor | None = None
        self._stamp: tuple[int, int] | None = None
        self._version = tensor_version(centers)  # when the first part came
        _BY_CENTERS[id(centers)] = self

    @staticmethod
    def of(centers: Tensor) -> "PendingGradients | None":
        return _BY_CENTERS.get(id(centers))

    @staticmethod
    def pending_ids() -> set[int]:
        """Give the ids of the centres that have a gradient pending."""
        return {key for key, pending in _BY_CENTERS.items() if pending.parts}

    def release(self) -> None:
        if PendingGradients.of(self.centers) is self:
            del _BY_CENTERS[id(self.centers)]
        self.clear()
        self._normalized = self._stamp = None

    def normalized_centers(self) -> Tensor | None:
        """Give the normalised centres in float16. A step caches them, which saves the forward pass a reading.

        Autograd's version tells of most other changes. Those made through ``.data`` are spot-checked for.
        """
        if not self.centers.is_contiguous():
            return None
        if self.cached_normalized() is not None:
            kernels.normalize.refresh(self.centers, self._normalized)  # type: ignore[arg-type]
        else:
            self._normalized = None  # first, so that the new ones take their memory
            self._normalized = normalize_and_pad(self.centers, torch.float16)
            self._stamp = tensor_version(self.centers), self.centers.data_ptr()
        return self._normalized

    def cached_normalized(self) -> Tensor | None:
        is_fresh = self._stamp == (tensor_version(self.centers), self.centers.data_ptr())
        return self._normalized if is_fresh and self.centers.is_contiguous() else None

    def after_step(self, *, cache_updated: bool) -> None:
        """Tell autograd that the centres have changed, and note whether their normalised cache followed."""
        torch.autograd.graph.increment_version(self.centers)
        self._stamp = (tensor_version(self.centers), self.centers.data_ptr()) if cache_updated else None

    def before_forward(self) -> None:
        """Drop the last ``exp_logits``, so that memory does not grow under gradient accumulation."""
        for part in self.parts[-1:]:
            part.loop.exp_logits = None

    def add(self, part: LowRankGrad, accumulator: Any) -> None:
        """Note a backward pass, unless it leaves out the centres, whose node is ``accumulator``."""
        try:
            if not will_execute_node(accumulator):
                return
        except RuntimeError:
            raise RuntimeError(
                "autograd.grad cannot give the gradient of centres that a CenterSGD or CenterAdamW owns. "
                "Use fulgurite.functional.margin_softmax_loss for that."
            ) from None
        if self.scaler_proxy.inverse_scale is not None:  # a scaler has skipped the earlier parts' step
            self.clear()
        if not self.parts:
            self._version = tensor_version(self.centers)
            watch_grad(self.centers, self.clear)
        self.parts.append(part)
        self.scaler_proxy.watch(part.grad_factor, part.target_grads)

    def clear(self) -> None:
        if self.parts and PendingGradients.of(self.centers) in (self, None):  # or a newer one is watching
            unwatch_grad(self.centers)
        self.parts = []
        self.scaler_proxy.clear()

    def take(self) -> list[LowRankGrad]:
        """Hand over what is pending, freed of the loss scale, and forget it."""
        parts, inverse_scale = self.parts, self.scaler_proxy.inverse_scale
        self.clear()
        if parts and tensor_version(self.centers) != self._version:
            raise RuntimeError(
                "The centres were changed between backward() and step(), which forms their gradient from "
                "them. Change them after step(), or give them to one of torch's optimizers."
            )
        if inverse_scale is not None:
            parts = [
                LowRankGrad(loop, grad_factor * inverse_scale, targets, target_grads * inverse_scale)
                for loop, grad_factor, targets, target_grads in parts
            ]
        return parts


class SummedGradient:
    """The sum of low-rank gradients, over every row that any of them reaches, or over ``all_rows``."""

    def __init__(self, parts: list[LowRankGrad], all_rows: bool) -> None:
        self.parts, first = parts, parts[0].loop
        self.rows, self.chunks, self._loops = first.rows, first.chunks, [first]
        self.is_fused = isinstance(first, FusedChunkLoop)
        if all_rows or len(parts) > 1:
            self._unite([part.loop for part in parts], all_rows)

    def _unite(self, loops: list[ChunkLoop], all_rows: bool) -> None:
        samples = [loop.rows.index for loop in loops if loop.rows.index is not None]
        if all_rows or len(samples) < len(loops):
            self.rows = CenterRows(self.rows.centers, self.rows.sub_centers)
        elif len(samples) > 1:
            self.rows = self.rows._replace(index=torch.cat(samples).unique())
        chunk_size = min([loop.chunk_size for loop in loops])
        self._loops = [loop.over(self.rows, chunk_size) for loop in loops]
        self.is_fused = all(isinstance(loop, FusedChunkLoop) for loop in loops)
        self.chunks = self._loops[0].chunks

    def for_normalized(self, chunk: slice) -> Tensor:
        """Give the negatives' part of the gradient for a chunk's normalised centres, padded. Fused only."""
        total = None
        for part, loop in zip(self.parts, self._loops, strict=True):
            gradient = self._zero_unsampled(loop.normalized_grad(chunk, part.grad_factor), part, chunk)
            total = gradient if total is None else total.float().add_(gradient)
        assert total is not None
        return total

    def for_centers(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk, and the whole gradient for its centres."""
        centers, positions = self.rows.centers, [self.rows.positions(part.targets) for part in self.parts]
        for chunk in self.chunks:
            total = None
            for part, loop, targets in zip(self.parts, self._loops, positions, strict=True):
                gradient = centers.new_empty(chunk.stop - chunk.start, centers.shape[1])
                loop.write_gradient(chunk, part.grad_factor, gradient)
                loop.add_to_targets(
                    self._zero_unsampled(gradient, part, chunk), part.target_grads, targets - chunk.start
                )
                total = gradient if total is None else total.add_(gradient)
            assert total is not None
            yield chunk, total

    def _zero_unsampled(self, gradient: Tensor, part: LowRankGrad, chunk: slice) -> Tensor:
        """Zero, in place, the rows that were not in this part's sample."""
        sample, index = part.loop.rows.index, self.rows.index
        if sample is not None and sample is not index:
            rows = (
                torch.arange(chunk.start, chunk.stop, device=sample.device) if index is None else index[chunk]
            )
            nearest = sample[torch.searchsorted(sample, rows).clamp_max(len(sample) - 1)]
            gradient[: len(rows)].masked_fill_((nearest != rows)[:, None], 0)
        return gradient
