"""Build the backbone, detector and image scales from the settings, for training and ``predict``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hydra.utils import get_object

from ..config.instantiate import blame
from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..errors import UserError
from ..training.components import build_augment, build_backbone
from .features import FeatureExtractor
from .inference import InferenceSettings
from .model.detector import Detector
from .model.dinov2 import Dinov2
from .model.trunk import Trunk
from .views import Scales

_DISTORTIONS = (
    "degrees",
    "max_shift",
    "color_offset",
    "color_gain",
    "color_ramp",
    "elastic_amplitude",
    "erase",
)


class Model(NamedTuple):
    """The detector's parts. ``distorts`` says whether training does more than resize and mirror."""

    extractor: FeatureExtractor
    detector: Detector
    scales: Scales
    testing: InferenceSettings
    distorts: bool


def build_model(plan: Plan, num_classes: int, precision: str) -> Model:
    config, data = plan.config, plan.config["data"]
    if precision != "32-true" and not precision.endswith("-mixed"):
        raise UserError(
            f"trainer.precision={precision} does not suit boxes. Use bf16-mixed, 16-mixed or 32-true."
        )
    if config["augment"]["size"] is not None:
        raise UserError("augment.size does not apply to recipe=wsddn. Set data.scales instead.")
    trunk = _build_trunk(plan)
    scales = Scales(_sides(config, "data"), data["max_side"], trunk.stride)
    test_scales = (
        scales if config["test"]["scales"] is None else replace(scales, sides=_sides(config, "test"))
    )
    testing = InferenceSettings(**config["test"] | {"scales": test_scales})

    augment = build_augment(plan, image_sizes_of(plan), precision, trunk)
    augment.flip = 0  # views are mirrored before they reach it, so that the cache can tell them apart
    strengths = [getattr(augment, name) for name in _DISTORTIONS]
    distorts = any(x not in (0, (0, 0)) for x in strengths) or augment.max_zoom != (1, 1) or augment.crop_area
    cache_bytes = data["cache_gib"] * 2**30 if trunk.frozen and plan.command == "train" else 0
    return Model(
        FeatureExtractor(trunk, augment, cache_bytes),
        Detector(config, trunk, num_classes),
        scales,
        testing,
        bool(distorts),
    )


def image_sizes_of(plan: Plan) -> ImageSizes:
    """A square of the first scale, padded, since photos keep their shapes."""
    side = _sides(plan.config, "data")[0]
    return ImageSizes((side, side), (side, side), "pad")


def _sides(config: Mapping[str, Any], section: str) -> list[int]:
    if (sides := config[section]["scales"]) == []:
        raise UserError(f"{section}.scales is empty. Give the shorter side in pixels, as in [504].")
    return sides if isinstance(sides, list) else [sides]


def _build_trunk(plan: Plan) -> Trunk:
    node, extra = plan.config["backbone"], {}
    with blame("backbone"):
        kind = get_object(node["_target_"])
    if not (isinstance(kind, type) and issubclass(kind, Trunk)):
        raise UserError(
            f"backbone={plan.choices['backbone']} gives embeddings, and recipe=wsddn needs feature maps.\n"
            "Choose from dinov2, resnet, vgg16 and tiny."
        )
    if issubclass(kind, Dinov2) and plan.checkpoint:
        weights = plan.checkpoint.weights.items()
        prefix = "backbone.vit."
        extra["weights"] = {name.removeprefix(prefix): x for name, x in weights if name.startswith(prefix)}
    trunk = build_backbone(plan, **extra)
    assert isinstance(trunk, Trunk)
    if trunk.architecture:  # so that the checkpoint opens without the folder that the weights came from
        node["name"] = trunk.architecture
    return trunk.eval()
