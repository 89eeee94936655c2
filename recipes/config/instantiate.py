"""Instantiate a section of the settings with Hydra, and name the key when that fails."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..errors import UserError, did_you_mean
from .targets import import_target
from .validation import checked


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Report a component's refusal of its settings as the user's mistake under ``key``."""
    try:
        yield
    except (ValueError, TypeError, ImportError, MisconfigurationException, InstantiationException) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        raise UserError(f"{key}: {cause or error}") from error


def build(
    key: str,
    node: Mapping[str, Any],
    target: Callable[..., Any] | None = None,
    *,
    optional: Collection[str] = (),
    **extra: Any,
) -> Any:
    """Call a class with a section's values, after checking them against its signature.

    Args:
        key: Where the section stands in the settings, for messages.
        node: Plain values, and ``_target_`` unless ``target`` is given. ``_partial_`` defers the call.
        target: The class or function, for sections that name none.
        optional: Names in ``node`` or ``extra`` that are passed only to a class that takes them.
        extra: Arguments that the recipe works out.
    """
    function = target or import_target(key, node["_target_"])
    unwanted = set(optional) - parameter_names(function)
    node, extra = ({name: x for name, x in each.items() if name not in unwanted} for each in (node, extra))
    with blame(key):
        call = partial(target, **node) if target else instantiate(node, _partial_=True, _convert_="all")
        parameters = _parameters(function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in call.keywords.items():
            if name in extra:
                raise UserError(f"{key}.{name} is set by the recipe. Leave it out.")
            if name in parameters:
                call.keywords[name] = checked(f"{key}.{name}", value, parameters[name].annotation)
            elif not takes_any:
                owner = f" of {node['_target_']}" if "_target_" in node else ""
                raise UserError(f"{key}.{name} is not a setting{owner}.{did_you_mean(name, parameters)}")
        if node.get("_partial_"):
            return partial(call, **extra)
        for name, each in parameters.items():
            is_required = each.default is each.empty and each.kind not in (
                each.VAR_POSITIONAL,
                each.VAR_KEYWORD,
            )
            if is_required and name not in call.keywords | extra and not call.args:
                raise UserError(f"The class of {key} needs {name}. Add +{key}.{name}=… to the command.")
        return call(**extra)


def parameter_names(function: Callable[..., Any]) -> set[str]:
    """The arguments that it takes by name, with those that a class's ``**kwargs`` hand on to its bases."""
    names: set[str] = set()
    for each in getattr(function, "__mro__", [function]):
        parameters = _parameters(each).values()
        names |= {parameter.name for parameter in parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, eval_str=True).parameters
    except NameError:  # its annotations name what is imported only for type checkers
        return inspect.signature(function).parameters
    except ValueError:  # built in, without a signature
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}
