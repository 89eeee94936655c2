"""The detection recipe's settings and commands."""

from dataclasses import dataclass
from typing import Any, Literal

from ..settings import (
    MAX_IMAGE_SIDE,
    MEASURING,
    RUNNING,
    TRAINING,
    Component,
    ExportSettings,
    ImageDataSettings,
    ImageRecipeSettings,
    Marks,
    PredictSettings,
    setting,
)
from ..spec import Command, RecipeSpec

_DETECTING = (*MEASURING, "predict")


@dataclass
class _Data(ImageDataSettings):
    images: str | None = setting(path=True, with_root=True)
    boxes: str | None = setting(read_by=TRAINING, path=True, with_root=True)
    train_split: str | int | None = setting(with_root=True)
    val_split: str | int | None = setting(with_root=True)
    holdout: float | None = setting()
    group_by: str | int | None = setting(with_root=True)
    negative_tags: Any = setting(read_by=_DETECTING)
    difficult_tags: bool = setting(read_by=TRAINING, formerly=True)
    limit: int | None = setting(with_root=True, at_least=1)
    proposals: str | None = setting(read_by=_DETECTING, path=True, with_root=True)
    proposal_order: Literal["auto", "xyxy", "yxyx"] = setting(read_by=_DETECTING)
    max_proposals: int = setting(read_by=_DETECTING, at_least=1)
    scales: int | list[int] = setting(read_by=RUNNING, at_least=1, at_most=MAX_IMAGE_SIDE)
    max_side: int = setting(read_by=RUNNING, at_least=1, at_most=MAX_IMAGE_SIDE)


@dataclass
class _Model:
    pooling: Literal["align", "max"] = setting()
    pool_size: int = setting(at_least=1, fixed=True)
    hidden: int = setting(at_least=1, fixed=True)
    dropout: float = setting(read_by=TRAINING, at_least=0, at_most=1)
    background: bool = setting()


@dataclass
class _Solver:
    tag_loss: Literal["sum", "mean"] = setting(formerly="sum")
    refinement_lr_factor: float = setting(above=0, formerly=1.0)
    bias_lr_factor: float = setting(above=0, formerly=1.0)
    bias_decay: bool = setting(formerly=True)


@dataclass
class _Test:
    scales: int | list[int] | None = setting(at_least=1, at_most=MAX_IMAGE_SIDE)
    flip: bool = setting()
    nms: float = setting(at_least=0, at_most=1)
    detections: int = setting(at_least=1)
    eleven_point: bool = setting(read_by=MEASURING)
    monitor: Literal["proxy_score", "tag_map", "map", "coco_map"] = setting(read_by=TRAINING)
    stage: Literal["auto", "first", "student"] = setting(read_by=("eval", "predict", "export"), saved=False)


@dataclass
class _Propose:
    method: Literal["auto", "sam", "selective_search"] = setting(formerly="selective_search")
    name: str = setting()
    max_side: int | None = setting(at_least=32, at_most=2048)
    points: int | None = setting(at_least=1, at_most=128)


@dataclass
class _Student:
    share: float = setting(at_least=0, at_most=0.95, fixed=True, formerly=0.0)
    rounds: int = setting(at_least=1)
    size: int | None = setting(read_by=RUNNING, at_least=1, at_most=MAX_IMAGE_SIDE)
    views: int | None = setting(at_least=1, at_most=16)
    frozen: bool | None = setting(fixed=True)
    lr_factor: float = setting(above=0)
    nms: float = setting(read_by=RUNNING, at_least=0, at_most=1)


@dataclass
class WsddnSettings(ImageRecipeSettings):
    """The keys of ``configs/recipe/wsddn.yaml``."""

    data: _Data = setting()
    backbone: Component = setting(within=dict.fromkeys(("frozen", "lr_factor"), Marks(read_by=TRAINING)))
    model: _Model = setting(read_by=RUNNING)
    solver: _Solver = setting()
    student: _Student = setting()
    test: _Test = setting(read_by=RUNNING)
    propose: _Propose = setting(read_by=_DETECTING)
    # eval reads them for the plots of the maps and weights.
    cscm: Component = setting(
        read_by=MEASURING,
        within={
            **dict.fromkeys(("=", "source"), Marks(read_by=RUNNING)),
            "foreground": Marks(formerly=False),
        },
    )
    refinement: Component = setting(
        within={
            **dict.fromkeys(("=", "heads", "start_batch", "regression"), Marks(read_by=RUNNING)),
            "objectness": Marks(formerly=False),
        }
    )


@dataclass
class _Predict(PredictSettings):
    tags: str | None = setting(None, path=True)
    format: Literal["coco", "yolo", "voc", "all"] | None = setting(None)
    threshold: float | None = setting(None, at_least=0, at_most=1)
    draw: int | None = setting(None, at_least=0)


_CHOOSING_PHOTOS = ("root", "val_root", "images", "train_split", "val_split", "holdout", "group_by", "limit")
_HELP = {
    "train": """
fulgurite train recipe=wsddn                      # a detector from tags alone, on generated scenes
fulgurite train recipe=wsddn data.root=photos     # a folder a class, a CSV of tags, COCO, VOC, YOLO and more
fulgurite train recipe=wsddn preset=voc07_fast data.root=VOCdevkit

data.boxes  data.images  data.proposals  data.group_by  data.negative_tags  data.scales  student.share""",
    "eval": "\n\ntest.stage",
    "predict": """
fulgurite predict checkpoint=outputs/RUN input=photos threshold=0.3 draw=50 output_dir=found
fulgurite predict checkpoint=outputs/RUN input=photos tags=tags.csv  # also COCO, YOLO and VOC sets
fulgurite predict checkpoint=outputs/RUN input=photos format=yolo    # a set from untagged photos

data.proposals  test.stage
tags       the photos' tags, in any form that data.root takes
format     of the model-labelled set: coco, yolo, voc or all; by default all with tags, else none
threshold  one score for all classes; by default each has its own, chosen on held-out tags
draw       how many photos to draw; by default all""",
    "export": """
fulgurite export checkpoint=outputs/RUN test.stage=first   # a detector's first stage, which takes proposals

test.stage  student.size  student.nms  test.detections""",
    "check": """
fulgurite check recipe=wsddn data.root=VOCdevkit data.proposals=boxes.mat  # with the proposals' recall

data.boxes  data.images  data.proposals""",
    "propose": """
fulgurite propose data.root=photos  # train does this too, where there are none
fulgurite propose data.root=photos propose.method=selective_search propose.max_side=500

data.root  data.images  data.num_workers  propose.method  propose.name  propose.points  output_dir""",
}

SPEC = RecipeSpec(
    name="wsddn",
    settings=WsddnSettings,
    build=f"{__package__}.recipe:assemble",
    commands={
        "predict": Command(
            f"{__package__}.commands.predict:predict",
            _Predict,
            takes_checkpoint=True,
            forgets=("data.proposals",),
        ),
        "export": Command(f"{__package__}.commands.export:export", ExportSettings, takes_checkpoint=True),
        "check": Command(f"{__package__}.commands.check:check"),
        "preview": Command(f"{__package__}.commands.preview:preview"),
        "propose": Command(
            f"{__package__}.commands.propose:propose",
            reads=(
                *(f"data.{name}" for name in _CHOOSING_PHOTOS),
                *("seed", "data.negative_tags", "data.max_proposals", "propose"),
                *("trainer=", "trainer.accelerator"),
            ),
            needs={"data.root": "data.root=PATH: a folder of photos, or a data set"},
            summary="Make region proposals for wsddn. Repeat it to continue.",
        ),
    },
    demo_preset="wsddn_demo",
    help=_HELP,
    own_options={"backbone": ("dinov2", "resnet", "vgg16", "tiny")},
    headline_metrics=("val/map", "val/tag_map"),
    memory_keys=(
        "data.batch_size",
        "data.scales",
        "test.scales",
        "student.size",
        "data.max_proposals",
        "data.cache_gib",
    ),
)
