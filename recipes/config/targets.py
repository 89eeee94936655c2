"""A user's own classes, which come in by ``_target_``. Checkpoints note where one was, but never its name."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from ..errors import UserError

TARGET = "._target_"
OWN_CLASS = ".own_class"  # among a checkpoint's values, in place of a section's _target_


def own_targets(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, str]:
    """Each section whose ``_target_`` is not its option's, with that target. Both have dotted keys."""
    return {
        key.removesuffix(TARGET): target
        for key, target in values.items()
        if key.endswith(TARGET) and target not in (None, defaults.get(key))
    }


def allow_local_imports() -> None:
    """Put the working folder last on Python's path, where it shadows no installed package."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_target(section: str, target: str) -> Any:
    """The class or function that a section's ``_target_`` names."""
    try:
        return instantiate({"_target_": target, "_partial_": True}).func
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        raise UserError(
            f"{section}{TARGET}={target} cannot be imported. {reason}\n"
            "Write MODULE.CLASS, of a module that is installed or in the working folder."
        ) from error


def is_subclass(target: str, of: str | None) -> bool:
    """Whether one ``_target_`` names a subclass of another. False for what cannot be imported."""
    allow_local_imports()
    try:
        return of is not None and issubclass(import_target("", target), import_target("", of))
    except (UserError, TypeError):
        return False
