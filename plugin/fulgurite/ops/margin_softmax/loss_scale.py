"""Let ``torch.amp.GradScaler`` reach a gradient that is no parameter's ``.grad``.

A stand-in parameter carries a gradient of zero, which adds nothing to a clipped norm and loses nothing to
clipping. When the scaler unscales that zero, the call is overheard: it gives away the scale, and takes
the verdict on overflow. An optimizer that declared itself aware of the scaler would get both more simply,
but Lightning refuses ``gradient_clip_val`` for those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._foreach_utils import _foreach_supported_types


class _Zero(Tensor):
    watched: list[Tensor]
    inverse_scale: Tensor | None
    across_ranks: bool

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func is torch._amp_foreach_non_finite_check_and_unscale_:
                gradients, found, inverse_scale = args
                for zero in (gradient for gradient in gradients if isinstance(gradient, cls)):
                    zero.inverse_scale = inverse_scale
                    found.masked_fill_(~torch.stack([x.isfinite().all() for x in zero.watched]).all(), 1)
                    if zero.across_ranks and dist.is_available() and dist.is_initialized():
                        dist.all_reduce(found, dist.ReduceOp.MAX)
        return result


_foreach_supported_types.append(_Zero)  # or clipping would take the backbone's gradients one at a time


class GradScalerProxy:
    """Watches tensors that carry the loss scale.

    Args:
        listed: An optimizer's parameters. The stand-in is among them only while something is watched, so
            code that maps them to a module's between steps, as Lightning's fine-tuning does, finds all.
        across_ranks: They differ between ranks, which must all skip a step if any has overflowed.
    """

    _version: int

    def __init__(self, listed: list[Tensor], across_ranks: bool) -> None:
        self.parameter = nn.Parameter(torch.zeros(1))
        self._listed, self._across_ranks = listed, across_ranks
        self._move_to(self.parameter.device)

    @property
    def inverse_scale(self) -> Tensor | None:
        """What to multiply the watched tensors by, if a scaler has been at them."""
        return self._zero.inverse_scale

    def watch(self, *tensors: Tensor) -> None:
        if tensors[0].device != self.parameter.device:
            self._move_to(tensors[0].device)
        self._zero.watched += tensors
        self._zero.across_ranks = self._across_ranks
        self.parameter.grad = self._zero
        if self._listed[-1] is not self.parameter:
            self._listed.append(self.parameter)

    def clear(self) -> None:
        if self._plain._version != self._version:  # clipping by an overflowed norm leaves NaN in it
            self._version = self._plain.zero_()._version
        self.parameter.grad, self._zero.watched, self._zero.inverse_scale = None, [], None
        if self._listed[-1] is self.parameter:
            self._listed.pop()

    def _move_to(self, device: torch.device) -> None:
        self.parameter.data = torch.zeros(1, dtype=torch.float32, device=device)
        self._plain = torch.zeros(1, dtype=torch.float32, device=device)
        self._zero, self._version = self._plain.as_subclass(_Zero), self._plain._version
        self._zero.watched, self._zero.inverse_scale = [], None
