"""Private names of torch. Importing this changes nothing in it."""

import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten

# Aliases, as every step calls them.
assert_async = torch._assert_async  # asserts on the device, without waiting for it
tensor_version: Callable[[Tensor], int] = operator.attrgetter("_version")  # counts changes in place
will_execute_node = torch._C._will_engine_execute_node  # in this backward pass; raises under autograd.grad

DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"  # a model's list of the names that DDP leaves alone

_WATCHED: dict[int, "weakref.WeakMethod[Callable[[], None]]"] = {}


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of these would run a forward or backward hook, its own or a global one."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or any(
            m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
            for m in modules
        )
    )


def own_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """List each module's own parameters and buffers, several times as quickly as its iterators do."""
    return [
        x for m in modules for held in (m._parameters, m._buffers) for x in held.values() if x is not None
    ]


def foreach_clone(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy floating-point tensors in a few launches."""
    return torch._foreach_mul(tuple(tensors), 1)


def join_in_shared_memory(parts: Sequence[np.ndarray]) -> Tensor:
    """Concatenate flat uint8 arrays in shared memory, with no second copy, as ``default_collate`` does."""
    storage = torch.UntypedStorage._new_shared(sum(part.size for part in parts))
    joined = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    if sys.platform == "linux" and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        # Twice as quick as writing to the mapping, where each new page is a fault.
        with open(storage._get_shared_fd(), "wb", buffering=2**18, closefd=False) as file:
            file.seek(0)
            file.writelines(part.data for part in parts)
    else:
        np.concatenate(parts, out=joined.numpy())
    return joined


def configure_dynamo(*, min_recompile_limit: int, split_for_ddp: bool) -> None:
    """Let ``torch.compile`` keep so many variants of a function, and say whether DDP may cut its graphs."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, min_recompile_limit)
    if not split_for_ddp:
        config.optimize_ddp = False


def state_dict_metadata(state: object) -> Any:
    """Give the dict that a ``state_dict()`` carries beside its tensors, if any. Loading ignores our keys."""
    return getattr(state, "_metadata", None)


def running_ddp() -> tuple[nn.Module | None, Sequence[Tensor]]:
    """Give the model whose forward pass DDP is running, if any, and the parameters that it averages."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    return (wrapper.module, wrapper._module_parameters) if wrapper else (None, ())


class ModuleWithHooks(nn.Module):
    """A module whose subclasses can step in where its tensors are converted, saved and loaded.

    torch's public hooks are stored on each instance, so a pickled module would have only those of its day.
    """

    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        """Apply ``fn`` to every tensor, for ``to``, ``half``, ``cuda`` and the like."""
        return super()._apply(fn, recurse)

    def _save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add the module's own tensors to a state dict."""
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take the module's own tensors from a state dict. The last argument is the list of errors."""
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._convert(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._save(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._load(state, prefix, *rest)


class UnscaleAwareGrad(Tensor):
    """A ``.grad`` whose ``on_unscale(found_inf, inverse_scale)`` runs when a ``GradScaler`` unscales it."""

    on_unscale: Callable[..., None]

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
                grads, found_inf, inverse_scale = args
                for grad in grads:
                    if isinstance(grad, cls):
                        grad.on_unscale(found_inf, inverse_scale)
        return result


@functools.cache
def allow_foreach(subclass: type[Tensor]) -> None:
    """From now on, gradient clipping keeps its foreach kernels when a gradient is of this class."""
    _foreach_supported_types.append(subclass)


def watch_grad(parameter: Tensor, on_drop: Callable[[], None]) -> None:
    """Call the method ``on_drop`` when a ``.grad`` that is None is zeroed, until :func:`unwatch_grad`.

    torch has no hook for it, so the parameter takes on a subclass while it is watched. That sees
    ``parameter.grad = None``. ``Module.zero_grad`` only reads a ``.grad`` that is None, so the subclass looks
    at who is reading. An extra parameter in the module would show both, but would shift every ``zip`` over
    two models' parameters.
    """
    key = id(parameter)
    _WATCHED[key] = weakref.WeakMethod(on_drop, lambda _: _WATCHED.pop(key, None))
    if type(parameter) is nn.Parameter:
        parameter.__class__ = _WatchedParameter


def unwatch_grad(parameter: Tensor) -> None:
    _WATCHED.pop(id(parameter), None)
    if type(parameter) is _WatchedParameter:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _notify(parameter: Tensor) -> None:
    if (reference := _WATCHED.get(id(parameter))) and (on_drop := reference()):
        on_drop()


@torch.compiler.disable
def _notify_if_zeroing(parameter: Tensor) -> None:
    """Look for ``Module.zero_grad`` among the callers, under any name that ``torch.compile`` gives it."""
    frame, home = inspect.currentframe(), vars(_module)
    while frame and not (frame.f_globals is home and "zero_grad" in frame.f_code.co_name):
        frame = frame.f_back
    if frame:
        _notify(parameter)


class _WatchedParameter(nn.Parameter):
    def __getattribute__(self, name: str) -> Any:
        if name == "grad":
            _notify_if_zeroing(self)
        return Tensor.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "grad" and value is None:
            _notify(self)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "grad":
            _notify(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy = super().__deepcopy__(memo)
        unwatch_grad(copy)
        return copy
