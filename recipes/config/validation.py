"""Check settings against their annotations and bounds. OmegaConf's typed containers judge each value."""

import functools
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from omegaconf import MISSING, ListConfig, OmegaConf, ValidationError

from ..errors import UserError
from ..settings import Component, marks_of, types_of

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def validate(config: dict[str, Any], settings: type) -> None:
    """Refuse the first value that does not suit its key, and turn whole numbers into floats where due."""
    types, marks = types_of(settings), marks_of(settings)
    for key in types | marks:
        *sections, name = key.split(".")
        node = functools.reduce(operator.getitem, sections, config)
        if key in types and name not in node:
            raise UserError(f"{key} has no value. Give it one in the recipe's YAML file.")
        value, hint = node.get(name), types.get(key, marks[key].get("type", Any))
        if hint == Component or is_dataclass(hint):
            if not isinstance(value, dict):
                cure = f"Set one value, as in {key}.NAME=VALUE."
                raise UserError(f"{key}={value} would replace a whole section. {cure}")
        elif name in node and value != MISSING:
            node[name] = checked(key, value, hint, marks[key])


def checked(key: str, value: Any, hint: Any, bounds: Mapping[str, Any] | None = None) -> Any:
    """``value`` in the first type of ``hint`` that holds it unchanged. Lists stand for tuples."""
    for option in _options(hint):
        with suppress(ValidationError, UserError):
            if (converted := _converted(value, option)) == value:
                break
    else:
        raise UserError(f"{key}={value} must be {_described(hint) or inspect.formatannotation(hint)}.")
    _require_within(key, converted, bounds or {})
    return converted


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _converted(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (list, tuple, Sequence) and isinstance(value, list):
        if len(value) != (_length(hint) or len(value)):
            raise ValidationError
        if _is_mixed(hint):
            return [checked("", item, each) for item, each in zip(value, arguments, strict=True)]
        if not arguments or arguments[0] not in _NAMES:
            return value
        return OmegaConf.to_container(ListConfig(value, element_type=arguments[0]))
    if origin in (int, float, bool, str) and not isinstance(value, list | dict | NoneType):
        return ListConfig([value], element_type=origin)[0]
    if origin is Literal:
        suits = value in arguments
    elif isinstance(origin, type) and origin not in (Any, inspect.Parameter.empty, Sequence):
        suits = _is_instance(value, origin)
    else:  # what cannot be judged is left to the class that gets it
        suits = origin is not Sequence
    if not suits:
        raise ValidationError
    return value


def _is_instance(value: Any, kind: type) -> bool:
    """Text stands for a path or an enum's member, and stays text, as Hydra passes it."""
    try:
        return isinstance(value, kind) or (isinstance(value, str) and issubclass(kind, PathLike | Enum))
    except TypeError:  # a Protocol or a TypedDict
        return True


def _length(hint: Any) -> int | None:
    return len(get_args(hint)) if get_origin(hint) is tuple and ... not in get_args(hint) else None


def _is_mixed(hint: Any) -> bool:
    return bool(_length(hint)) and any(each != get_args(hint)[0] for each in get_args(hint))


def _require_within(key: str, value: Any, marks: Mapping[str, Any]) -> None:
    bounds = {name: marks[name] for name in _BOUNDS if name in marks}
    for number in value if isinstance(value, list) else [value]:
        if not isinstance(number, int | float):
            continue
        if not all(_BOUNDS[name](number, bound) for name, bound in bounds.items()):
            words = (
                f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items() if bound < math.inf
            )
            raise UserError(f"{key}={value} must be {' and '.join(words)}.")
        if abs(number) == math.inf and "at_most" not in bounds:
            raise UserError(f"{key}={value} must be a number that is finite.")


def _described(hint: Any) -> str:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if len(_options(hint)) > 1:
        return " or ".join(dict.fromkeys(filter(None, map(_described, arguments))))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if _is_mixed(hint):
        items = (_described(each) or "anything" for each in arguments)
        return f"a list of {len(arguments)}: {', then '.join(items)}"
    if origin in (list, tuple, Sequence):
        length = f" of {_length(hint)}" if _length(hint) else ""
        return f"a list{length}, each {_described(arguments[0])}" if arguments else "a list"
    return _NAMES.get(origin, "")
