"""Import a package's modules on first use."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType


def import_on_use(package: str, modules: list[str]) -> Callable[[str], ModuleType]:
    """Make a package's ``__getattr__``. Importing sets the attribute, so it runs once for each module."""

    def load(name: str) -> ModuleType:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f".{name}", package)

    return load
