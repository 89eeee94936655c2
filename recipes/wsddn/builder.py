"""Build the backbone, detector and image scales from the settings, for training and ``predict``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..config.planning import Plan
from ..config.targets import import_target
from ..config.validation import checked
from ..data.images.sizes import ImageSizes
from ..errors import UserError
from ..training.components import build_augment, build_backbone, output_shape
from .batches import Batch, Scales
from .features import FeatureExtractor
from .inference import InferenceSettings
from .model.detector import Detector
from .model.dinov2 import Dinov2
from .model.trunk import Trunk, WrappedTrunk
from .photos import Detections, Photo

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
    inference: InferenceSettings
    distorts: bool

    def detect(self, batch: Batch, photos: Sequence[Photo]) -> dict[int, Detections]:
        return dict(self.inference.detect(batch, photos, self.extractor, self.detector))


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
    test_sides = scales.sides if config["test"]["scales"] is None else _sides(config, "test")
    inference = InferenceSettings(**config["test"] | {"scales": replace(scales, sides=test_sides)})

    augment = build_augment(plan, image_sizes_of(plan), precision, trunk)
    augment.flip = 0  # views are mirrored before they reach it, so that the cache can tell them apart
    strengths = [getattr(augment, name) for name in _DISTORTIONS]
    distorts = any(x not in (0, (0, 0)) for x in strengths) or augment.max_zoom != (1, 1) or augment.crop_area
    cache_bytes = data["cache_gib"] * 2**30 if trunk.frozen and plan.command == "train" else 0
    extractor = FeatureExtractor(trunk, augment, cache_bytes)
    return Model(extractor, Detector(config, trunk, num_classes), scales, inference, bool(distorts))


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
    kind = import_target("backbone", node["_target_"])
    is_trunk = isinstance(kind, type) and issubclass(kind, Trunk)
    if not is_trunk and "backbone" not in plan.own_classes:
        raise UserError(
            f"backbone={plan.choices['backbone']} gives embeddings, and recipe=wsddn needs feature maps.\n"
            "Choose from dinov2, resnet, vgg16 and tiny."
        )
    if is_trunk and issubclass(kind, Dinov2) and plan.checkpoint:
        weights = plan.checkpoint.weights.items()
        prefix = "backbone.vit."
        extra["weights"] = {name.removeprefix(prefix): x for name, x in weights if name.startswith(prefix)}
    trunk = build_backbone(plan, partial(_as_trunk, plan), ("frozen", "lr_factor"), **extra)
    assert isinstance(trunk, Trunk)
    if trunk.architecture:  # so that the checkpoint opens without the folder that the weights came from
        node["name"] = trunk.architecture
    return trunk.eval()


def _as_trunk(plan: Plan, net: nn.Module) -> Trunk:
    """A user's own network, with the channels and stride that it shows on an image."""
    if isinstance(net, Trunk):
        return net
    node, size = plan.config["backbone"], (224, 448)  # multiples of every usual stride and patch size
    _, channels, height, width = output_shape(plan, net, size, "[N, channels, H / stride, W / stride]")
    stride = size[0] // max(height, 1)
    if (height * stride, width * stride) != size:
        raise UserError(
            f"backbone._target_={node['_target_']} gives maps of {height}×{width} for images of "
            f"{size[0]}×{size[1]}.\nPad its convolutions, so that one whole stride divides both sides."
        )
    frozen = checked("backbone.frozen", node.get("frozen", False), bool)
    lr_factor = checked("backbone.lr_factor", node.get("lr_factor", 1.0), float, {"above": 0})
    return WrappedTrunk(net, channels, stride, frozen=frozen, lr_factor=lr_factor)
