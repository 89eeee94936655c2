"""Build both stages and their image scales from the settings, for training and ``predict``."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fulgurite import Augment
from fulgurite.augmentation.effects import distorts

from ..config.planning import Plan
from ..config.targets import import_target
from ..config.validation import checked
from ..data.images.sizes import ImageSizes
from ..errors import UserError
from ..inference.arguments import typed_keys
from ..training.components import build_augment, build_backbone, output_shape
from .batches import Batch, BatchRequest, Scales, ViewCache
from .features import FeatureExtractor
from .inference import InferenceSettings
from .model.detector import Detector
from .model.dinov2 import Dinov2
from .model.trunk import Trunk, WrappedTrunk
from .photos import Detections, Photo
from .student.network import Student
from .student.stage import StudentStage
from .student.training import saved_state

log = logging.getLogger(__name__)

STAGE_WORDS = {"first": "the first stage", "student": "the student"}
_OWN_KEYS = {
    "first": (
        "test.scales",
        "test.flip",
        "test.nms",
        "data.scales",
        "data.max_side",
        "data.max_proposals",
        "propose",
    ),
    "student": ("student.size", "student.nms"),
}
_UNMOVABLE = "proposals cannot follow it. Use augment.degrees, shear, brightness and the like."
_RESIZED = "photos are resized whole, with antialiasing. Set data.scales instead."
# Those that have to stay at this value, and why.
_REFUSED = {
    **{"policy": (None, _UNMOVABLE), "mixup": (0, _UNMOVABLE), "cutmix": (0, _UNMOVABLE)},
    **{"size": (None, _RESIZED), "fit": (None, _RESIZED), "crop_fraction": (1, _RESIZED)},
    "views": (1, "its first stage takes one view a step. For the student, set student.views."),
}


# What student.size, views and frozen are on a GPU and elsewhere. The size is a share of the first scale.
_GPU_STUDENT, _CPU_STUDENT, _SMALL_SIDE = (8 / 9, 2, False), (5 / 9, 1, True), 224


class Model(NamedTuple):
    """The first stage's parts, and the student if the run has one.

    ``distorts`` says whether the first stage's training does more than resize and mirror.
    """

    extractor: FeatureExtractor
    detector: Detector
    scales: Scales
    inference: InferenceSettings
    distorts: bool
    student: StudentStage | None = None

    @property
    def thresholds(self) -> Tensor:
        return self.detector.thresholds

    def modules(self) -> nn.ModuleDict:
        """Under their names in a checkpoint."""
        first_stage = {"backbone": self.extractor.trunk, "detector": self.detector}
        return nn.ModuleDict(first_stage | ({"student": self.student.network} if self.student else {}))

    def requests(self, photos: Sequence[Photo], batch_size: int) -> list[BatchRequest]:
        return self.inference.requests(photos, batch_size)

    def detect(
        self, batch: Batch, photos: Sequence[Photo], *, compare: bool = True, use_tags: bool = False
    ) -> dict[int, Detections]:
        """With the first stage, which has its views to ``compare`` anyway."""
        return dict(self.inference.detect(batch, photos, self.extractor, self.detector, use_tags=use_tags))


Stage = Model | StudentStage


def answering_stage(plan: Plan, model: Model) -> Stage:
    """The stage of the plan's checkpoint that ``test.stage`` asks for: by default the latest that trained."""
    assert plan.checkpoint
    asked, has_trained = plan.config["test"]["stage"], saved_state(plan.checkpoint.about) is not None
    has_own_proposals = typed_keys(plan, "data.proposals") and plan.config["data"]["proposals"] is not None
    if asked == "student" and not has_trained:
        raise UserError(f"{plan.checkpoint.path} has no trained student. Leave test.stage out.")
    if asked == "student" and has_own_proposals:
        raise UserError("The student takes no proposals. Leave out data.proposals or test.stage.")
    is_students = has_trained and asked != "first" and not has_own_proposals
    stage = model.student if model.student and is_students else model
    own, other = ("first", "student") if stage is model else ("student", "first")
    if ignored := typed_keys(plan, *_OWN_KEYS[other]):
        log.warning(
            "Ignoring %s: only %s reads that, and %s answers. test.stage chooses the stage.",
            *(", ".join(ignored), STAGE_WORDS[other], STAGE_WORDS[own]),
        )
    return stage


def build_model(plan: Plan, num_classes: int, precision: str, device: torch.device | None = None) -> Model:
    """``device`` is that of a new run, which decides the student's defaults."""
    config, data = plan.config, plan.config["data"]
    if precision != "32-true" and not precision.endswith("-mixed"):
        raise UserError(
            f"trainer.precision={precision} does not suit boxes. Use bf16-mixed, 16-mixed or 32-true."
        )
    check_augment(plan)
    trunk = _build_trunk(plan)
    scales = Scales(_sides(config, "data"), data["max_side"], trunk.stride)
    test_sides = scales.sides if config["test"]["scales"] is None else _sides(config, "test")
    test = config["test"]
    inference = InferenceSettings(
        replace(scales, sides=test_sides), test["flip"], test["nms"], test["detections"]
    )

    augment = build_augment(plan, image_sizes_of(plan), precision, trunk)
    augment.flip = 0  # views are mirrored before they reach it, so that the cache can tell them apart
    extractor = FeatureExtractor(
        trunk, augment, ViewCache(data["cache_gib"] * 2**30 * (plan.command == "train"))
    )
    model = Model(extractor, Detector(config, trunk, num_classes), scales, inference, distorts(augment))
    return (
        model._replace(student=_build_student(plan, model, device)) if config["student"]["share"] else model
    )


def check_augment(plan: Plan) -> None:
    """Refuse the ``augment`` settings that the detector cannot follow."""
    node, refused = plan.config["augment"], _REFUSED
    if typed_keys(plan, "augment.antialias"):  # in older checkpoints it is false, to no effect
        refused = refused | {"antialias": (True, _RESIZED)}
    for key, (neutral, reason) in refused.items():
        if node.get(key, neutral) != neutral:
            raise UserError(f"augment.{key}={node[key]} does not apply to recipe=wsddn: {reason}")


def _build_student(plan: Plan, model: Model, device: torch.device | None) -> StudentStage:
    """Settings that are null get their values, in the plan too, so that checkpoints keep them."""
    node, trunk, first = plan.config["student"], model.extractor.trunk, model.extractor.augment
    share, views, frozen = _GPU_STUDENT if device and device.type == "cuda" else _CPU_STUDENT
    size = max(round(model.scales.sides[0] * share), min(model.scales.sides[0], _SMALL_SIDE))
    defaults = {"size": size, "views": views, "frozen": frozen and trunk.frozen}
    node |= {key: value for key, value in defaults.items() if node[key] is None}
    side = max(1, round(node["size"] / trunk.stride)) * trunk.stride
    return StudentStage(
        Student(trunk, len(model.thresholds), frozen=node["frozen"]),
        side,
        # Its settings were tuned on mosaics that are zoomed without antialiasing.
        Augment(size=side, mean=first.mean, std=first.std, dtype=first.dtype, antialias=False).eval(),
        node["nms"],
        model.inference.detections,
        model.extractor.cache,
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
