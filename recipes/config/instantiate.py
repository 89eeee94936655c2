"""Instantiate a section of the settings with Hydra, and name the key when that fails."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..errors import UserError, did_you_mean
from .validation import checked


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Report a component's refusal of its settings as the user's mistake under ``key``."""
    try:
        yield
    except (ValueError, TypeError, ImportError, MisconfigurationException, InstantiationException) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        raise UserError(f"{key}: {cause or error}") from error


def build(key: str, node: Mapping[str, Any], target: Callable[..., Any] | None = None, **extra: Any) -> Any:
    """Call a class with a section's values, after checking them against its signature.

    Args:
        key: Where the section stands in the settings, for messages.
        node: Plain values, and ``_target_`` unless ``target`` is given. ``_partial_`` defers the call.
        target: The class or function, for sections that name none.
        extra: Arguments that the recipe works out.
    """
    with blame(key):
        call = partial(target, **node) if target else instantiate(dict(node), _partial_=True, _convert_="all")
        parameters = inspect.signature(call.func, eval_str=True).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in call.keywords.items():
            if name in extra:
                raise UserError(f"{key}.{name} is set by the recipe. Leave it out.")
            if name in parameters:
                call.keywords[name] = checked(f"{key}.{name}", value, parameters[name].annotation)
            elif not takes_any:
                raise UserError(f"{key}.{name} is not a setting.{did_you_mean(name, parameters)}")
        return partial(call, **extra) if node.get("_partial_") else call(**extra)
