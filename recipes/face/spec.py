"""The face recipe's settings and commands."""

from dataclasses import dataclass
from functools import partial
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

FALSE_MATCH_RATE = 0.01


@dataclass
class _Data(SizedDataSettings):
    pairs: str | None = setting(path=True, with_root=True)
    bins: str | list[str] | None = setting(path=True, with_root=True, replaces_root=True)
    ijb: str | None = setting(path=True, with_root=True, replaces_root=True)
    query: str | None = setting(path=True, with_root=True, replaces_root=True)
    gallery: str | None = setting(path=True, with_root=True, replaces_root=True)
    holdout: float | None = setting()
    photos_per_identity: int | None = setting(read_by=TRAINING, at_least=1)
    align: Literal["auto"] | bool = setting(read_by=RUNNING)
    kind: Literal["photos", "crops", "other"] | None = setting(read_by=RUNNING)
    fit: Fit = setting(read_by=RUNNING, with_weights=True)


@dataclass
class _Preprocess:
    mean: float | list[float] | None = setting(at_least=0)
    std: float | list[float] | None = setting(above=0)
    bgr: bool | None = setting()


@dataclass
class _Head:
    sharded: bool | None = setting()
    sample_rate: float = setting(above=0, at_most=1)
    sparse_updates: bool = setting(formerly=True)
    momentum_dtype: Literal["float32", "bfloat16"] | None = setting()
    warmup_epochs: float = setting(at_least=0)


@dataclass
class _Verification:
    fars: list[float] = setting()
    max_images: int = setting(at_least=2)
    ranks: list[int] = setting(at_least=1)
    mistakes: int = setting(read_by=("eval",), saved=False, at_least=0, at_most=100)


@dataclass
class FaceSettings(ImageRecipeSettings):
    """The keys of ``configs/recipe/face.yaml``."""

    data: _Data = setting()
    dataset: Component = setting(read_by=MEASURING, with_root=True, replaces_root=True)
    val_dataset: Component = setting(read_by=MEASURING, with_root=True, replaces_root=True)
    margin: Component = setting(within=MARGIN | {"_target_": Marks(read_by=MEASURING)})  # eval loads the head
    head: _Head = setting()
    verification: _Verification = setting(read_by=MEASURING)
    mirror: bool = setting(read_by=RUNNING, with_weights=True)
    weights: str | None = setting(path=True, gives_weights="preset=finetune")
    preprocess: _Preprocess = setting(read_by=RUNNING)
    finetune: FinetuneSettings = setting()
    init: Literal["torch", "arcface_torch"] = setting(formerly="torch", fixed=True)
    reference_batch: int | None = setting(at_least=1)
    sum_gradients: bool = setting(formerly=False)
    fuse: bool | None = setting()
    compile: bool | None = setting()
    cuda_graphs: bool | None = setting(costs_memory=True)


@dataclass
class _Predict(PredictSettings):
    landmarks: str | None = setting(None, path=True)


@dataclass
class _Enroll:
    gallery: str = setting(path=True)
    input: str | None = setting(None, path=True)
    remove: str | None = setting(None, text=True)


@dataclass
class _Identify(PredictSettings):
    gallery: str = setting(path=True)
    false_match_rate: float = setting(FALSE_MATCH_RATE, above=0, below=1)
    threshold: float | None = setting(None, at_least=-1, at_most=1)
    draw: int | None = setting(None, at_least=0)


@dataclass
class _Export(ExportSettings):
    measure: bool | None = setting(None)


@dataclass
class _Pack:
    landmarks: str | None = setting(None, path=True)
    quality: int | None = setting(95, at_least=1, at_most=100)


_PACKED = ("data.root", "data.val_root", "data.pairs")
_FOR_THRESHOLDS = (
    *(*_PACKED, "data.bins", "data.holdout", "data.cache_gib", "data.batch_size", "verification.fars"),
    *("trainer=", "trainer.accelerator", "trainer.devices", "trainer.precision"),
)
_gallery_command = partial(
    Command, may_take_checkpoint=True, reads_as="predict", recalls=f"{__package__}.gallery.file:recall"
)
_HELP = {
    "train": """
fulgurite train recipe=face                       # the built-in set, on any machine
fulgurite train recipe=face data.root=faces       # your images, a folder for each identity
fulgurite train preset=ms1mv3 data.root=ms1m      # insightface's RecordIO, with its published settings
fulgurite train preset=ms1mv3 data.root=ms1m backbone.precision=fp8  # faster, on an H100 or newer
fulgurite train preset=finetune weights=backbone.pt data.root=faces
fulgurite train recipe=face data.root=faces margin=adaface head.warmup_epochs=1
fulgurite train recipe=face data.root=faces trainer=ddp head.sample_rate=0.1  # millions of identities
fulgurite train -m recipe=face margin=arcface,cosface

data.val_root  data.pairs  data.bins  data.query  data.gallery  data.image_size  data.align  mirror  weights
head.sharded  head.sample_rate  head.warmup_epochs  margin.scale
backbone.precision  fuse  compile  cuda_graphs""",
    "eval": """
fulgurite eval checkpoint=outputs/RUN/checkpoints/best.ckpt data.root=faces data.pairs=pairs.txt
fulgurite eval checkpoint=backbone.pt data.bins=lfw.bin      # arcface_torch's weights
fulgurite eval checkpoint=outputs/RUN data.ijb=ijb/IJBC
fulgurite eval checkpoint=outputs/RUN data.query=query data.gallery=gallery  # Recall@k and mAP

data.pairs  data.bins  data.ijb  data.query  data.gallery  data.align  mirror""",
    "predict": """
fulgurite predict checkpoint=backbone.pt input=photos landmarks=points.csv

data.align  auto, true or false: whether faces are found and aligned
landmarks   a table of five points a face, to align by instead""",
    "enroll": """
fulgurite enroll checkpoint=sface input=people gallery=people.gallery  # a folder for each person
fulgurite enroll gallery=people.gallery input=people                   # adds the photos that are new
fulgurite enroll gallery=people.gallery "remove=Ann Lee"

checkpoint  gallery  input  remove  data.align  data.batch_size  trainer.accelerator""",
    "identify": """
fulgurite identify gallery=people.gallery input=photos  # writes faces.csv, and draws the photos
fulgurite identify gallery=people.gallery input=photos false_match_rate=0.001

gallery  input  output_dir  data.align  data.batch_size  trainer.accelerator
false_match_rate  the share of strangers who may get a name
threshold         a cosine, in place of that rate's
draw              how many photos to draw
checkpoint        where the gallery's model has moved to""",
    "export": """
fulgurite export checkpoint=backbone.pt data.bins=lfw.bin  # arcface_torch's weights, with thresholds

data.root  data.bins  data.pairs
measure    false leaves out the cosine thresholds, and needs no validation data""",
    "pack": """
fulgurite pack data.root=faces output_dir=packed       # train.rec, train.idx and property
fulgurite pack data.root=photos landmarks=points.csv   # aligned by your own landmarks
fulgurite pack data.val_root=lfw data.pairs=pairs.txt  # a .bin

data.root  data.val_root  data.pairs  data.image_size  data.align  data.num_workers
output_dir  landmarks  quality  checkpoint""",
    "check": """
fulgurite check recipe=face data.root=faces
fulgurite check checkpoint=outputs/RUN data.root=faces  # also wrong labels, and one person in two folders

checkpoint  data.val_root  data.pairs  data.bins""",
    "preview": "fulgurite preview recipe=face data.root=faces augment=strong seed=1\n\ndata.image_size",
}

SPEC = RecipeSpec(
    name="face",
    settings=FaceSettings,
    build=f"{__package__}.recipe:assemble",
    commands={
        "predict": Command(f"{__package__}.commands.predict:predict", _Predict, takes_checkpoint=True),
        "export": Command(
            f"{__package__}.commands.export:export", _Export, takes_checkpoint=True, reads=_FOR_THRESHOLDS
        ),
        "check": Command(f"{__package__}.commands.check:check", may_take_checkpoint=True),
        "preview": Command(f"{__package__}.recipe:preview"),
        "pack": Command(
            f"{__package__}.commands.pack:pack",
            _Pack,
            may_take_checkpoint=True,
            reads=(*_PACKED, "data.align", "data.image_size", "preprocess"),
            forgets=_PACKED,
            needs={
                "data.root": "data.root=PATH (identity folders or a list)",
                "data.pairs": "data.pairs=PATH",
            },
            summary="Pack identity folders or a list into RecordIO, and a pair list into a .bin.",
        ),
        "enroll": _gallery_command(
            f"{__package__}.commands.enroll:enroll",
            _Enroll,
            summary="Add a folder for each person to a gallery, or remove a person from it.",
        ),
        "identify": _gallery_command(
            f"{__package__}.commands.identify:identify",
            _Identify,
            summary="Name every face in photos, by the people of a gallery.",
        ),
    },
    demo_preset="face_demo",
    help=_HELP,
    memory_keys=("data.batch_size", "data.image_size", "head.sample_rate"),
    headline_metrics=("val/accuracy", "val/tar_at_far_1e-3", "val/tar_at_far_1e-4", "val/recall_at_1"),
    has_embeddings=True,
    has_identities=True,
    opens_bare_weights=True,
)
