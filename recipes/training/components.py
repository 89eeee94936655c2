"""Build an object from its settings, and blame the key when that fails."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import torch
from hydra.utils import get_object
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..backbones.initialization import initialize
from ..config.planning import Plan, did_you_mean
from ..data.images.framing import Framing
from ..errors import UserError

_INPUT_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Report a component's refusal of its settings as the user's mistake under ``key``."""
    try:
        yield
    except (ValueError, TypeError, ImportError, MisconfigurationException) as error:
        raise UserError(f"{key}: {error}") from error


def build(key: str, node: Mapping[str, Any], target: Callable[..., Any] | None = None, **extra: Any) -> Any:
    """Call ``target`` with the node's values, after checking them against its signature.

    Args:
        key: Where the node stands in the config, for messages.
        node: Plain values, and ``_target_`` unless ``target`` is given. ``_partial_`` defers the call.
        target: The class or function, for nodes that name none.
        extra: Arguments that the recipe works out.
    """
    if not isinstance(node, Mapping):
        raise UserError(f"{key}={node} would replace a whole section. Set one value, as in {key}.NAME=VALUE.")
    with blame(key):
        target = target or get_object(node["_target_"])
        values = {name: value for name, value in node.items() if not name.startswith("_")}
        parameters = inspect.signature(target, eval_str=True).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in values.items():
            if name in extra:
                raise UserError(f"{key}.{name} is set by the recipe. Leave it out.")
            if name not in parameters and not takes_any:
                raise UserError(f"{key}.{name} is not a setting.{did_you_mean(name, parameters)}")
            if name in parameters and not _fits(value, parameters[name].annotation):
                raise UserError(f"{key}.{name}={value} must be {_describe(parameters[name].annotation)}.")
            if name in parameters and parameters[name].annotation is float:
                values[name] = float(value)  # so that 4 and 4.0 give one and the same warning
        call = functools.partial(target, **(values | extra))
        return call if node.get("_partial_") else call()


def recipe_module(plan: Plan) -> ModuleType:
    """The ``recipe.py`` of the plan's recipe."""
    return importlib.import_module(f"..{plan.config['recipe']}.recipe", __package__)


def build_data(
    plan: Plan, trainer: Trainer, framing: Framing, target: Callable[..., Any], **extra: Any
) -> Any:
    """The recipe's DataModule, from the ``data`` settings, decoding to the size that ``framing`` gives."""
    node = plan.config["data"] | {"image_size": list(framing.decoded)}
    node.pop("oversample", None)
    data = build("data", node, target, seed=plan.config["seed"], **extra)
    data.trainer = trainer
    return data


def build_augment(
    plan: Plan, framing: Framing, precision: str = "32-true", backbone: torch.nn.Module | None = None
) -> Any:
    """The ``augment`` group, writing the dtype that the first convolution computes in.

    A ``mean`` or ``std`` of ``auto`` becomes the backbone's, in the plan too, so that checkpoints keep it.
    """
    dtype = _INPUT_DTYPES.get(precision.split("-")[0], torch.float32)
    node = plan.config["augment"]
    node |= {name: getattr(backbone, name, 0.5) for name in ("mean", "std") if node.get(name) == "auto"}
    if type(mirror := plan.config.get("mirror", True)) is not bool:
        raise UserError(f"mirror={mirror} must be true or false.")
    if not mirror:
        node = node | {"flip": 0.0}
    if framing.seen != framing.decoded:
        node = node | {"size": list(framing.seen)}
    augment = build("augment", {"seed": plan.config["seed"], **node}, dtype=dtype)
    if node.get("crop_area"):  # so that an aspect of 1 distorts nothing, whatever the output's shape
        height, width = framing.seen
        augment.crop_aspect = tuple(aspect * width / height for aspect in augment.crop_aspect)
    for name in ("mean", "std"):
        if isinstance(node.get(name), list) and len(node[name]) not in (1, 3):
            raise UserError(
                f"augment.{name}={node[name]} must be one number, or three for red, green and blue."
            )
    return augment


def build_backbone(plan: Plan, **extra: Any) -> torch.nn.Module:
    """The ``backbone`` group. With a file to take the weights from, none are downloaded.

    Weights from elsewhere are loaded here, so that a misfit is refused before any data is read.
    """
    node, source = plan.config["backbone"], plan.source
    for name in ("embedding_size", "width"):
        if isinstance(node.get(name), int) and node[name] < 1:
            raise UserError(f"backbone.{name}={node[name]} must be at least 1.")
    if "image_size" in extra and "frozen" in node:
        raise UserError(
            f"backbone={plan.choices['backbone']} gives feature maps, for recipe=wsddn.\n"
            "For embeddings choose an iresnet, small, timm or pretrained."
        )
    if source and "pretrained" in node:
        node = node | {"pretrained": False}
    backbone = build("backbone", node, **extra)
    if source is None:
        initialize(backbone, plan.config.get("init", "torch"))
    if source and (source.is_bare or source is not plan.checkpoint):
        source.load_backbone(backbone)
    return backbone


def _fits(value: Any, hint: Any) -> bool:
    """Whether a value from YAML suits a type annotation. Lists stand for tuples."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple and arguments and arguments[-1] is not ...:
        return isinstance(value, list) and len(value) == len(arguments) and all(map(_fits, value, arguments))
    if origin in (list, tuple, Sequence):
        return isinstance(value, list) and all(_fits(item, (*arguments, Any)[0]) for item in value)
    if origin is float:
        return type(value) in (int, float) and math.isfinite(value)
    if origin is int:
        return type(value) is int
    return (
        origin in (Any, inspect.Parameter.empty) or not isinstance(origin, type) or isinstance(value, origin)
    )


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(filter(None, map(_describe, arguments))))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple and arguments and arguments[-1] is not ...:
        return f"a list of {len(arguments)}, each {_describe(arguments[0])}"
    if origin in (list, tuple, Sequence):
        return f"a list, each {_describe(arguments[0])}" if arguments else "a list"
    return _TYPE_NAMES.get(origin, "")
