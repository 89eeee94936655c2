"""Notice when a parameter's gradient is dropped, though that gradient is not in its ``.grad``.

torch has no hook for it. ``parameter.grad = None`` is seen by a subclass that the parameter takes on while it
is watched. ``Module.zero_grad`` passes over a parameter whose ``.grad`` is None, so that method is wrapped.
An extra parameter in the module would show both, but would shift every ``zip`` over two models' parameters.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_WATCHED: dict[int, "weakref.WeakMethod[Callable[[], None]]"] = {}


def watch(parameter: Tensor, on_drop: Callable[[], None]) -> None:
    """Call the method ``on_drop`` when the gradient is dropped, until :func:`unwatch`."""
    _wrap_module_zero_grad()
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


class _WatchedParameter(nn.Parameter):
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


@functools.cache
def _wrap_module_zero_grad() -> None:
    original = nn.Module.zero_grad

    @functools.wraps(original)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        original(self, set_to_none)
        for parameter in self.parameters() if _WATCHED else ():
            _notify(parameter)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]
