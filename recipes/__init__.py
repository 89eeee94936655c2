"""The command line, the training recipes behind it, and :class:`Embedder`, which puts their models to use."""

from typing import TYPE_CHECKING, Any

from .errors import UserError

if TYPE_CHECKING:
    from .inference.embedder import Embedder

__all__ = ["Embedder", "UserError"]


def _load(name: str) -> Any:
    """Import torch only for those who ask for a model, so that the command's help comes at once."""
    if name != "Embedder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .inference.embedder import Embedder

    return Embedder


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load
