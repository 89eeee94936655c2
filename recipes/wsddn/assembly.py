"""The model and the way it looks at photos, from a job's settings: what training and ``predict`` share."""

from typing import NamedTuple

from hydra.utils import get_object

from ..config.planning import Plan
from ..data.images.framing import Framing
from ..errors import UserError
from ..training.components import blame, build, build_augment, build_backbone
from .features import Extractor
from .inference import Testing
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
    """``distorts`` tells whether training does more to a photo than resize and mirror it."""

    extractor: Extractor
    detector: Detector
    scales: Scales
    testing: Testing
    distorts: bool


def build_model(plan: Plan, num_classes: int, precision: str) -> Model:
    config, data = plan.config, plan.config["data"]
    if precision != "32-true" and not precision.endswith("-mixed"):
        raise UserError(
            f"trainer.precision={precision} does not suit boxes. Use bf16-mixed, 16-mixed or 32-true."
        )
    if type(data["cache_gib"]) not in (int, float) or not data["cache_gib"] >= 0:
        raise UserError(
            f"data.cache_gib is {data['cache_gib']!r}. Give a number of GiB, or 0 to keep nothing."
        )
    framing = Framing.of(config)
    if config["augment"]["size"] is not None:
        raise UserError("augment.size does not apply to recipe=wsddn. Set data.scales instead.")
    trunk = _build_trunk(plan)
    scales = Scales.checked("data.scales", data["scales"], data["max_side"], trunk.stride)
    test = dict(config["test"])
    sides = test.pop("scales")
    test_scales = Scales.checked(
        "test.scales", data["scales"] if sides is None else sides, data["max_side"], trunk.stride
    )
    testing = build("test", test, Testing, scales=test_scales)

    augment = build_augment(plan, framing, precision, trunk)
    augment.flip = 0  # views are mirrored before they reach it, so that the cache can tell them apart
    strengths = [getattr(augment, name) for name in _DISTORTIONS]
    distorts = any(x not in (0, (0, 0)) for x in strengths) or augment.max_zoom != (1, 1) or augment.crop_area
    room = data["cache_gib"] * 2**30 if trunk.frozen and plan.command == "train" else 0
    return Model(
        Extractor(trunk, augment, room), Detector(config, trunk, num_classes), scales, testing, bool(distorts)
    )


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
