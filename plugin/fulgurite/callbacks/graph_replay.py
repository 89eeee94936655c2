"""Stands in for a module's ``forward``, and decides for each call whether CUDA graphs replay it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import has_hooks, own_tensors, tree_flatten
from .graph_capture import LEAF_TYPES, Capture, NotCapturable, autocast_state

_CALLS_BEFORE_RECAPTURE = 3  # in a row with one new signature, so that a last batch causes none
_MAX_MEMORY_SHARE = 0.4  # of the device's


def replay_in_training(module: nn.Module, device: torch.device, cure: str) -> Callable[[], None]:
    """Capture ``module`` at its first training batch, and give the function that undoes this.

    ``cure`` ends every message about what cannot be captured.
    """
    own_forward = vars(module).get("forward")
    module.forward = _GraphedForward(module, device, cure)
    return lambda: setattr(module, "forward", own_forward) if own_forward else delattr(module, "forward")


class _GraphedForward:
    """Replays the calls that are like the captured one, and runs all others eagerly."""

    def __init__(self, module: nn.Module, device: torch.device, cure: str) -> None:
        self.module, self.device, self.cure, self.__wrapped__ = module, device, cure, module.forward
        self._modules = list(module.modules())
        self._capture: Capture | None = None
        self._signature: Any = None
        self._last_signature: Any = None
        self._repeats = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as an average of its weights, runs eagerly."""
        return functools.partial, (self.__wrapped__,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        try:
            capture = self._capture_for(leaves, structure)
        except NotCapturable as reason:
            message = f"CUDA graphs cannot replay {type(self.module).__name__}: {reason}. {self.cure}"
            raise RuntimeError(message) from reason.__cause__
        return self.__wrapped__(*args, **kwargs) if capture is None else capture.replay(leaves)

    def _capture_for(self, leaves: Sequence[Any], structure: Any) -> Capture | None:
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            return None
        if self._capture is not None and self._capture.awaits_backward():  # it holds that call's activations
            return None
        if not (self._is_replayable() and self._accepts(self._signature_of(leaves, structure))):
            # Graphs never lend out their memory, so on a full device they go, to be captured again.
            if self._capture is not None and _memory_share(self.device) > _MAX_MEMORY_SHARE:
                self._capture = None
            return None
        if self._capture is None:
            self._capture = Capture(self.module, self.__wrapped__, leaves, structure, self.device)
        return self._capture

    def _is_replayable(self) -> bool:
        if not (self.module.training and torch.is_grad_enabled()) or torch.is_anomaly_enabled():
            return False
        if hooked := has_hooks(self._modules[1:]):
            warnings.warn(
                f"{type(self.module).__name__} runs without CUDA graphs while its submodules have hooks, "
                "which a replay would not call.",
                stacklevel=1,
            )
        return not hooked

    def _signature_of(self, leaves: Sequence[Any], structure: Any) -> Any:
        """All that a capture fixes. Fine-tuning, for one, changes the modes in mid-run."""
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.device != self.device:
                raise NotCapturable(f"it is given a tensor on {leaf.device}, not on {self.device}")
            if not isinstance(leaf, LEAF_TYPES):
                raise NotCapturable(f"it is given a {type(leaf).__name__}, not tensors and plain values")
        inputs = [(x.shape, x.dtype, x.requires_grad) if isinstance(x, Tensor) else x for x in leaves]
        state = [(id(x), x.data_ptr(), x.requires_grad) for x in own_tensors(self._modules)]
        return (
            structure,
            inputs,
            state,
            [part.training for part in self._modules],
            autocast_state(self.device),
        )

    def _accepts(self, signature: Any) -> bool:
        """Whether the graphs are for this signature. They go over to a new one once that has lasted."""
        self._repeats = self._repeats + 1 if signature == self._last_signature else 1
        self._last_signature = signature
        if signature == self._signature:
            return True
        if self._signature is not None and self._repeats < _CALLS_BEFORE_RECAPTURE:
            return False
        self._signature, self._capture = signature, None
        return True


def _memory_share(device: torch.device) -> float:
    return torch.cuda.memory_reserved(device) / torch.cuda.get_device_properties(device).total_memory
