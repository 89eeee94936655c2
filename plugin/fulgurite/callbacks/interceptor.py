"""Changing what one object's method returns, for a while."""

from collections.abc import Callable
from typing import Any


class Interceptor:
    """Stands in for ``owner.name(batch, ...)``, and returns ``amend(batch, result)`` until removed.

    ``prepare`` may change the batch before the method, and ``amend``, get it.

    Interceptors stack, and can be removed in any order: Lightning tears callbacks down in the order it
    set them up, and other libraries may have wrapped the same method since.
    """

    def __init__(
        self,
        owner: object,
        name: str,
        amend: Callable[[Any, Any], Any],
        prepare: Callable[[Any], Any] | None = None,
    ) -> None:
        self._owner, self._name, self._amend, self._prepare = owner, name, amend, prepare
        self._method = getattr(owner, name)
        self._method_is_inherited = name not in vars(owner)
        self._active = True
        setattr(owner, name, self)

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._active and self._prepare:
            batch = self._prepare(batch)
        result = self._method(batch, *args, **kwargs)
        return self._amend(batch, result) if self._active else result

    def remove(self) -> None:
        """Stop amending, and take every stopped interceptor off the top of the stack."""
        self._active = False
        while isinstance(top := vars(self._owner).get(self._name), Interceptor) and not top._active:
            if top._method_is_inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, top._method)
