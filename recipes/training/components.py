"""The data, the augmentation and the backbone of a recipe on images, from its settings."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer

from ..backbones.initialization import initialize
from ..config.instantiate import build
from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..errors import UserError
from .datasets import build_datasets

_INPUT_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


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
    dtype = _INPUT_DTYPES.get(precision.split("-")[0], torch.float32)
    node = plan.config["augment"]
    node |= {name: getattr(backbone, name, 0.5) for name in ("mean", "std") if node.get(name) == "auto"}
    if not plan.config.get("mirror", True):
        node = node | {"flip": 0.0}
    if image_sizes.seen != image_sizes.decoded:
        node = node | {"size": list(image_sizes.seen)}
    augment = build("augment", {"seed": plan.config["seed"], **node}, dtype=dtype)
    if node.get("crop_area"):  # so that an aspect of 1 distorts nothing, whatever the output's shape
        height, width = image_sizes.seen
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
    if source and "pretrained" in node:
        node = node | {"pretrained": False}
    backbone = build("backbone", node, **extra)
    if source is None:
        initialize(backbone, plan.config.get("init", "torch"))
    if source and (source.is_bare or source is not plan.checkpoint):
        source.load_backbone(backbone)
    return backbone
