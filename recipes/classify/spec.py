"""The classification recipe's settings and commands."""

from dataclasses import dataclass
from typing import Literal

from ..settings import (
    MARGIN,
    MEASURING,
    RUNNING,
    TRAINING,
    Component,
    ExportSettings,
    FinetuneSettings,
    Fit,
    ImageRecipeSettings,
    Marks,
    PredictSettings,
    SizedDataSettings,
    setting,
)
from ..spec import Command, RecipeSpec

_OF_THE_MODEL = Marks(read_by=RUNNING)


@dataclass
class _Data(SizedDataSettings):
    fit: Fit = setting(read_by=RUNNING)
    oversample: float = setting(read_by=RUNNING, at_least=1, at_most=2)  # beyond, Augment would skip pixels
    holdout: float = setting()
    multi_label: bool | None = setting(read_by=RUNNING, formerly=False, fixed=True)
    decode: Literal["auto", "device", "workers"] = setting(read_by=TRAINING, formerly="workers")
    balance: Literal["sampling", "weights"] | None = setting(read_by=TRAINING)


@dataclass
class _Finetune(FinetuneSettings):
    probe: bool = setting(formerly=False)
    lr_factor: float = setting(formerly=1.0)
    keep_statistics: bool = setting(formerly=False)


@dataclass
class ClassifySettings(ImageRecipeSettings):
    """The keys of ``configs/recipe/classify.yaml``."""

    data: _Data = setting()
    dataset: Component = setting(read_by=MEASURING, with_root=True, replaces_root=True)
    val_dataset: Component = setting(read_by=MEASURING, with_root=True, replaces_root=True)
    augment: Component = setting(within={"=": _OF_THE_MODEL})  # one that crops has images decoded larger
    loss: Component = setting(
        read_by=MEASURING, within={"=": _OF_THE_MODEL, "label_smoothing": Marks(at_least=0, at_most=1)}
    )
    finetune: _Finetune = setting()
    margin: Component = setting(
        read_by=MEASURING, within=MARGIN | dict.fromkeys(("=", "scale", "sub_centers"), _OF_THE_MODEL)
    )


@dataclass
class _Predict(PredictSettings):
    top: int | None = setting(None, at_least=1)


_HELP = {
    "train": """
fulgurite train recipe=classify                   # handwritten digits, on any machine
fulgurite train recipe=classify data.root=photos  # your photos, a folder for each class
fulgurite train recipe=classify data.root=tags.csv  # several labels an image
fulgurite train recipe=classify data.root=photos loss=svm backbone.name=convnext_tiny
fulgurite train recipe=classify dataset._target_=torchvision.datasets.CIFAR10 +dataset.root=cifar

data.holdout  data.image_size  data.fit  data.balance  data.multi_label  backbone.name  backbone.pretrained
finetune.lr_factor  augment.crop_area""",
    "predict": "fulgurite predict checkpoint=outputs/RUN input=photos top=3\n\ntop        how many classes",
    "check": "fulgurite check recipe=classify data.root=photos output_dir=checked\n\ndata.val_root",
    "preview": """
fulgurite preview recipe=classify data.root=photos  # any folder of images, with classes or without
fulgurite preview recipe=classify data.root=photos augment.degrees=15 augment.erase=0.5

data.image_size  data.fit""",
}

SPEC = RecipeSpec(
    name="classify",
    settings=ClassifySettings,
    build=f"{__package__}.recipe:assemble",
    commands={
        "predict": Command(f"{__package__}.predict:predict", _Predict, takes_checkpoint=True),
        "export": Command(f"{__package__}.export:export", ExportSettings, takes_checkpoint=True),
        "check": Command(f"{__package__}.check:check"),
        "preview": Command(f"{__package__}.recipe:preview"),
    },
    demo_preset="classify_demo",
    help=_HELP,
    implied_options={"margin": "loss=margin"},  # no other loss would use it
    memory_keys=("data.batch_size", "data.image_size"),
    headline_metrics=("val/balanced_accuracy", "val/top5_accuracy", "val/macro_f1"),
    has_embeddings=True,
)
