"""Let ``torch.amp.GradScaler`` unscale and check a gradient that is no parameter's ``.grad``.

A proxy parameter carries a gradient of zero, which adds nothing to a clipped norm and loses nothing to
clipping. When the scaler unscales that zero, we learn the scale and report any overflow. An optimizer that
declared itself aware of the scaler could do both more simply, but Lightning refuses ``gradient_clip_val``
for those.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._compat.torch import UnscaleAwareGrad, allow_foreach, tensor_version


class _Zero(UnscaleAwareGrad):
    watched: list[Tensor]
    inverse_scale: Tensor | None
    across_ranks: bool

    def on_unscale(self, found_inf: Tensor, inverse_scale: Tensor) -> None:
        self.inverse_scale = inverse_scale
        found_inf.masked_fill_(~torch.stack([x.isfinite().all() for x in self.watched]).all(), 1)
        if self.across_ranks and dist.is_available() and dist.is_initialized():
            dist.all_reduce(found_inf, dist.ReduceOp.MAX)


class GradScalerProxy:
    """Stands for scaled tensors in an optimizer's parameters.

    Args:
        params: An optimizer's parameters. The proxy is among them only while something is watched, so
            code that maps them to a module's between steps, as Lightning's fine-tuning does, finds all.
        across_ranks: They differ between ranks, which must all skip a step if any has overflowed.
    """

    _version: int

    def __init__(self, params: list[Tensor], across_ranks: bool) -> None:
        allow_foreach(_Zero)
        self.parameter = nn.Parameter(torch.zeros(1))
        self._params, self._across_ranks = params, across_ranks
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
        if self._params[-1] is not self.parameter:
            self._params.append(self.parameter)

    def clear(self) -> None:
        if tensor_version(self._plain) != self._version:  # clipping by an overflowed norm leaves NaN in it
            self._version = tensor_version(self._plain.zero_())
        self.parameter.grad, self._zero.watched, self._zero.inverse_scale = None, [], None
        if self._params[-1] is self.parameter:
            self._params.pop()

    def _move_to(self, device: torch.device) -> None:
        self.parameter.data = torch.zeros(1, dtype=torch.float32, device=device)
        self._plain = torch.zeros(1, dtype=torch.float32, device=device)
        self._zero, self._version = self._plain.as_subclass(_Zero), tensor_version(self._plain)
        self._zero.watched, self._zero.inverse_scale = [], None
