"""The typed settings that all recipes share, and how a recipe declares its own.

A settings class is a schema, as Hydra's structured configs are. The default values stay in the YAML files.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypedDict, TypeVar, Unpack, get_type_hints

# Sets of commands, for the mark read_by.
TRAINING = ("train", "check", "preview")  # the last two try out a command line of train's
MEASURING = (*TRAINING, "eval")  # those that validate
RUNNING = (*MEASURING, "predict", "export")  # those that build the model
EVERY_COMMAND = ("*",)
MAX_IMAGE_SIDE = 4096

Component = dict[str, Any]
"""The type of a setting that :func:`build` turns into an object: a ``_target_`` and its arguments."""

Size = int | tuple[int, int]  # height and width, or one number for both
Fit = Literal["crop", "pad", "stretch"]  # how an image of another shape is brought to a size
_T = TypeVar("_T")


class Marks(TypedDict, total=False):
    """What the commands know about a key, besides its type.

    Attributes:
        read_by: The commands that take it. By default its section's, or else ``TRAINING``.
        type: The annotation of a ``Component``'s key that the recipe reads too.
        path: It is taken as typed, and made absolute.
        text: It is taken as typed, as a person's name must be.
        at_least: With ``above``, ``at_most`` and ``below``: bounds on a number, or on each in a list.
        saved: False keeps it out of checkpoints.
        fixed: A command that loads a checkpoint, ``resume=`` included, refuses another value for it.
        formerly: Its value in checkpoints that are older than the key.
        resume_only: ``eval``, ``predict`` and ``export`` start from the default, not from the checkpoint.
        with_weights: ``weights=`` passes it on to the new run.
        gives_weights: It names a file of weights that a new run starts from, best with this override.
        with_root: It describes ``data.root``, so a command that is given other data forgets it.
        replaces_root: It names data that stands alone, so a command that is given it forgets ``data.root``.
        own_class_keeps: Under a user's own ``_target_``, the section keeps only these of its option's keys.
        costs_memory: Unless it is false, it takes memory on the device. The advice after running out says so.
        within: The marks of a ``Component``'s keys, by ``fnmatch`` pattern. ``"="`` is the choice of option.
    """

    read_by: tuple[str, ...]
    type: Any
    path: bool
    text: bool
    at_least: float
    above: float
    at_most: float
    below: float
    saved: bool
    fixed: bool
    formerly: Any
    resume_only: bool
    with_weights: bool
    gives_weights: str
    with_root: bool
    replaces_root: bool
    own_class_keeps: tuple[str, ...]
    costs_memory: bool
    within: Mapping[str, Any]


def setting(default: Any = MISSING, **marks: Unpack[Marks]) -> Any:
    """Declare a field of a settings class. Its marks add to those that a base class gave it.

    Args:
        default: Only for a command's own keys, which no YAML file holds.
        marks: Any of :class:`Marks`. The usual ones are the bounds ``at_least``, ``above``, ``at_most`` and
            ``below``; ``path``, for a file's or folder's name; ``read_by``, the commands that take the key;
            and ``fixed``, for a value that cannot differ from the checkpoint's.
    """
    return field(default=default, kw_only=True, metadata=marks)


def _once_a_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """``functools.cache``, in a type that lets mypy pass it a class."""
    return functools.cache(function)


@_once_a_class
def types_of(settings: type) -> dict[str, Any]:
    """The annotation of each key, as in ``{"data.batch_size": int}``. A section comes before its keys."""
    types = {}
    for name, hint in get_type_hints(settings).items():
        types[name] = hint
        if isinstance(hint, type) and is_dataclass(hint):
            types |= {f"{name}.{key}": inner for key, inner in types_of(hint).items()}
    return types


@_once_a_class
def marks_of(settings: type) -> dict[str, Marks]:
    """The marks of each key, section and pattern, the most specific first."""
    table: dict[str, Any] = {}
    for base in filter(is_dataclass, reversed(settings.__mro__)):
        for each in fields(base):
            table[each.name] = table.get(each.name, {}) | dict(each.metadata)
            for pattern, marks in each.metadata.get("within", {}).items():
                name = f"{each.name}=" if pattern == "=" else f"{each.name}.{pattern}"
                table[name] = table.get(name, {}) | marks
    for name, hint in get_type_hints(settings).items():
        if isinstance(hint, type) and is_dataclass(hint):
            table |= {f"{name}.{key}": marks for key, marks in marks_of(hint).items()}
    return dict(sorted(table.items(), key=lambda item: (-item[0].count("."), not item[0].endswith("="))))


MARGIN = {"easy_margin": Marks(formerly=False)}  # within the margin group, for the recipes that have it
_LOOP, _DEVICE = Marks(read_by=TRAINING), Marks(read_by=(*MEASURING, "predict"))
_TRAINER = {
    **dict.fromkeys(("=", "accelerator", "devices", "precision", "benchmark", "deterministic"), _DEVICE),
    **dict.fromkeys(("min_epochs", "max_epochs", "min_steps", "max_steps", "max_time"), _LOOP),
    **dict.fromkeys(("val_check_interval", "limit_train_batches", "overfit_batches"), _LOOP),
    **dict.fromkeys(("gradient_clip_algorithm", "sync_batchnorm", "enable_model_summary"), _LOOP),
    # Lightning takes lower values and fails in mid-run, or trains nothing.
    "accumulate_grad_batches": Marks(read_by=TRAINING, at_least=1),
    "check_val_every_n_epoch": Marks(read_by=TRAINING, at_least=1),
    "log_every_n_steps": Marks(read_by=TRAINING, at_least=1),
    "gradient_clip_val": Marks(read_by=TRAINING, at_least=0),
    "num_sanity_val_steps": Marks(read_by=TRAINING, at_least=-1),
}


@dataclass
class DataSettings:
    """The ``data`` keys that every recipe has.

    Attributes:
        root: The data set's file or folder.
        batch_size: Per process.
        num_workers: Loader workers per process. None divides the cores among the processes.
    """

    root: str | None = setting(path=True)
    batch_size: int = setting(read_by=(*MEASURING, "predict"), at_least=1)
    num_workers: int | None = setting(read_by=EVERY_COMMAND, at_least=0)


@dataclass
class RecipeSettings:
    """The keys that every recipe has. A recipe's own class derives from it.

    Each field is the command-line key of that name, and is declared with :func:`setting`. A field that is
    a dataclass, such as ``data``, is a section.
    """

    recipe: str = setting(read_by=EVERY_COMMAND, saved=False)
    output_dir: str | None = setting(read_by=EVERY_COMMAND, path=True, saved=False)
    resume: str | None = setting(read_by=("train",), path=True, saved=False)
    checkpoint: str | None = setting(read_by=(), path=True, saved=False)  # see Command.takes_checkpoint
    seed: int = setting(read_by=RUNNING, at_least=0, at_most=2**32 - 1)
    cpu_threads: int | None = setting(read_by=EVERY_COMMAND, at_least=1)
    checkpoint_minutes: float | None = setting(at_least=0, at_most=math.inf)
    ddp_timeout_minutes: float = setting(read_by=MEASURING, above=0, at_most=math.inf)
    data: DataSettings = setting(read_by=MEASURING)
    optimizer: Component = setting()
    schedule: Component = setting(within={"decay_after_warmup": Marks(formerly=False)})
    trainer: Component = setting(read_by=MEASURING, resume_only=True, within=_TRAINER)
    logger: Component = setting(read_by=MEASURING, resume_only=True)
    callbacks: Component = setting(read_by=MEASURING, resume_only=True)


@dataclass
class ImageDataSettings(DataSettings):
    """The ``data`` keys of a recipe that reads images from files."""

    val_root: str | None = setting(path=True, with_root=True)
    cache_gib: float = setting(at_least=0, at_most=math.inf)


@dataclass
class ImageRecipeSettings(RecipeSettings):
    """The keys of a recipe that trains a backbone on augmented images."""

    data: ImageDataSettings = setting()
    backbone: Component = setting(
        read_by=RUNNING,
        with_weights=True,
        own_class_keeps=("embedding_size",),
        within={
            **dict.fromkeys(("embedding_size", "width"), Marks(at_least=1)),
            "precision": Marks(with_weights=False),
        },
    )
    augment: Component = setting(
        within={
            **dict.fromkeys(("padding", "crop_area"), Marks(read_by=RUNNING)),
            **dict.fromkeys(("resize", "mean", "std"), Marks(read_by=RUNNING, with_weights=True)),
            "antialias": Marks(read_by=RUNNING, with_weights=True, formerly=False),
            "size": Marks(
                type=Size | None, read_by=RUNNING, with_weights=True, at_least=1, at_most=MAX_IMAGE_SIDE
            ),
        }
    )


@dataclass
class SizedDataSettings(ImageDataSettings):
    """The ``data`` keys of a recipe whose images are all brought to one size."""

    image_size: Size = setting(read_by=RUNNING, with_weights=True, at_least=1, at_most=MAX_IMAGE_SIDE)


@dataclass
class FinetuneSettings:
    """The ``finetune`` keys: how the pretrained part of a backbone learns."""

    frozen_epochs: float = setting(at_least=0)
    lr_factor: float = setting(at_least=0)
    keep_statistics: bool = setting()


@dataclass
class PredictSettings:
    """The keys that only ``predict`` has, for its :class:`Command`. A subclass may add others.

    Attributes:
        input: The file or folder to predict on.
    """

    input: str = setting("???", path=True)


@dataclass
class ExportSettings:
    """The keys of ``export`` alone."""

    opset: int | None = setting(None)
