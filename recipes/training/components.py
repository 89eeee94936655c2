"""The data, the augmentation and the backbone of a recipe on images, from its settings."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from lightning import Trainer

from fulgurite import Augment, GPUAugmentation

from ..config.instantiate import build, parameter_names
from ..config.keys import key_of
from ..config.planning import Plan
from ..config.targets import import_target
from ..data.images.sizes import ImageSizes
from ..errors import UserError
from .datasets import build_datasets
from .trainer import compute_dtype


def build_data(
    plan: Plan, trainer: Trainer | None, image_sizes: ImageSizes, target: Callable[..., Any], **extra: Any
) -> Any:
    """The recipe's DataModule, from the ``data`` settings, decoding to ``image_sizes.decoded``."""
    node = plan.config["data"] | {"image_size": image_sizes.decoded}
    node.pop("oversample", None)
    data = target(**node, seed=plan.config["seed"], **build_datasets(plan), **extra)
    data.trainer = trainer
    return data


def build_augment(
    plan: Plan, image_sizes: ImageSizes, precision: str = "32-true", backbone: torch.nn.Module | None = None
) -> Any:
    """The ``augment`` group, writing the dtype that the first convolution computes in.

    A ``mean`` or ``std`` of ``auto`` becomes the backbone's, in the plan too, so that checkpoints keep it.
    """
    node = plan.config["augment"]
    node |= {name: getattr(backbone, name, 0.5) for name in ("mean", "std") if node.get(name) == "auto"}
    if not plan.config.get("mirror", True):
        node = node | {"flip": 0.0}
    if image_sizes.model_input != image_sizes.decoded:
        node = node | {"size": list(image_sizes.model_input)}
    augment = build("augment", {"seed": plan.config["seed"], **node}, dtype=compute_dtype(precision))
    if node.get("crop_area"):  # so that an aspect of 1 distorts nothing, whatever the output's shape
        height, width = image_sizes.model_input
        augment.crop_aspect = tuple(aspect * width / height for aspect in augment.crop_aspect)
    for name in ("mean", "std"):
        if isinstance(node.get(name), list) and len(node[name]) not in (1, 3):
            raise UserError(
                f"augment.{name}={node[name]} must be one number, or three for red, green and blue."
            )
    return augment


def augmenting(plan: Plan, augment: Augment) -> GPUAugmentation:
    """The callback for batches of ``(images, labels)``. Under mixup or CutMix it gives ``MixedLabels``."""
    for name in sorted({"views", "fit", "crop_fraction"} & set(plan.config["augment"])):
        cure = "Leave it out." if name == "views" else "Use data.fit."
        raise UserError(f"recipe={plan.spec.name} does not take augment.{name}. {cure}")
    return GPUAugmentation(augment, labels=1, label_pairs=True) if augment.mixes else GPUAugmentation(augment)


def build_backbone(
    plan: Plan,
    adapt: Callable[[Any], torch.nn.Module] | None = None,
    optional: Collection[str] = ("image_size", "embedding_size"),
    **extra: Any,
) -> torch.nn.Module:
    """The ``backbone`` group. With a file to take the weights from, none are downloaded.

    Weights from elsewhere are loaded here, so that a misfit is refused before any data is read.

    Args:
        plan: The job.
        adapt: Checks a user's own network, and gives what the recipe uses. By default it has to give
            embeddings of images of ``image_size``.
        optional: The arguments that a user's own class need not take.
        extra: Arguments that the recipe works out.
    """
    node, source, is_own = plan.config["backbone"], plan.source, "backbone" in plan.own_classes
    if source and source.network is not None:
        return source.network
    if source and "pretrained" in node:
        node = node | {"pretrained": False}
    if node.get("precision") is None:  # an IResNet's default, of which a user's own class need not know
        optional = [*optional, "precision"]
    backbone = build("backbone", node, optional=optional if is_own else (), **extra)
    if is_own and not isinstance(backbone, torch.nn.Module):
        raise UserError(f"{_named(plan)} gives a {type(backbone).__name__}, and no torch.nn.Module.")
    if is_own and adapt:
        backbone = adapt(backbone)
    elif is_own:
        _check_embeddings(plan, backbone, extra["image_size"])
    if source and (source.is_bare or source is not plan.checkpoint):
        source.load_backbone(backbone)
    return backbone


def output_shape(plan: Plan, backbone: torch.nn.Module, size: tuple[int, int], wanted: str) -> list[int]:
    """Run a user's own backbone on two blank images. ``wanted`` spells its shape, as ``[N, D]``."""
    modes = [(module, module.training) for module in backbone.modules()]
    try:
        with torch.no_grad():
            output = backbone.eval()(torch.zeros(2, 3, *size))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{_named(plan)} cannot take images of shape {[2, 3, *size]}: {reason}") from error
    for module, was_training in modes:
        module.training = was_training
    shape = list(output.shape) if isinstance(output, torch.Tensor) else []
    if len(shape) != len(wanted.split(",")) or shape[0] != 2:
        given = shape or f"a {type(output).__name__}"
        raise UserError(
            f"{_named(plan)} gives {given} for images of shape {[2, 3, *size]}.\n"
            f"recipe={plan.spec.name} needs one tensor of shape {wanted}."
        )
    return shape


def _check_embeddings(plan: Plan, backbone: torch.nn.Module, size: tuple[int, int]) -> None:
    """A class that does not take ``embedding_size`` decides it, in the plan too, unless it is typed."""
    node, (_, width) = plan.config["backbone"], output_shape(plan, backbone, size, "[N, embedding_size]")
    is_typed = "backbone.embedding_size" in map(key_of, plan.overrides)
    is_passed = "embedding_size" in parameter_names(import_target("backbone", node["_target_"]))
    if width != node.get("embedding_size") and (is_typed or is_passed):
        raise UserError(
            f"{_named(plan)} gives embeddings of size {width}, and backbone.embedding_size is "
            f"{node.get('embedding_size')}.\nMake the two agree."
        )
    node["embedding_size"] = width


def _named(plan: Plan) -> str:
    return f"backbone._target_={plan.own_classes['backbone']}"
