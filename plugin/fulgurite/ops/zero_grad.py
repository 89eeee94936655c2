"""Notice when a parameter's gradient is dropped, though that gradient is not in its ``.grad``.

torch has no hook for it, so the parameter takes on a subclass while it is watched. That sees
``parameter.grad = None``. ``Module.zero_grad`` only reads a ``.grad`` that is None, so the subclass looks
at who is reading. An extra parameter in the module would show both, but would shift every ``zip`` over two
models' parameters.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_WATCHED: dict[int, "weakref.WeakMethod[Callable[[], None]]"] = {}


def watch(parameter: Tensor, on_drop: Callable[[], None]) -> None:
    """Call the method ``on_drop`` when the gradient is dropped, until :func:`unwatch`."""
    key = id(parameter)
    _WATCHED[key] = weakref.WeakMethod(on_drop, lambda _: _WATCHED.pop(key, None))
    if type(parameter) is nn.Parameter:
        parameter.__class__ = _WatchedParameter


def unwatch(parameter: Tensor) -> None:
    _WATCHED.pop(id(parameter), None)
    if type(parameter) is _WatchedParameter:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _notify(parameter: Tensor) -> None:
    if (reference := _WATCHED.get(id(parameter))) and (on_drop := reference()):
        on_drop()


@torch.compiler.disable
def _notify_if_zeroing(parameter: Tensor) -> None:
    """Look for ``Module.zero_grad`` among the callers, under any name that ``torch.compile`` gives it."""
    frame, home = inspect.currentframe(), vars(torch.nn.modules.module)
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
        unwatch(copy)
        return copy
