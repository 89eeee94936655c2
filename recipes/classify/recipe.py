"""Build the classification recipe's task and data from its settings."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import nn

from fulgurite._compat.lightning import set_max_epochs

from ..backbones import TimmEmbedder
from ..config.keys import key_of
from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..data.sources.tag_list import LabelledSets
from ..errors import UserError
from ..inference.arguments import typed_keys
from ..inspection.preview import Source, draw_preview, file_source, labelled_sources
from ..training.callbacks.finetuning import Finetuning
from ..training.components import augmenting, build_augment, build_backbone, build_data
from ..training.mixing import keep_rows_apart
from ..training.parts import Parts
from .data import ClassifyData
from .decoding import choose_decoding, whole_photos
from .digits import load_digits
from .heads import LinearHead, build_head
from .multi_label import MultiLabelTask
from .probe import MAX_CLASSES, LinearProbe
from .task import ClassifyTask

_EPOCHS, _MIN_STEPS = 20, 200


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Build the task and its data.

    List the files before any download, and build the model before decoding them.
    """
    training, image_sizes = plan.command == "train", ImageSizes.of(plan.config)
    data = build_data(plan, trainer, image_sizes, ClassifyData, checkpoint=plan.checkpoint)
    data.find(training)
    plan.config["data"]["multi_label"] = data.multi_label  # for the checkpoints
    backbone = build_backbone(plan, image_size=image_sizes.model_input)
    augment = build_augment(plan, image_sizes, trainer.precision, backbone)
    head = build_head(plan, len(data.class_names))
    callbacks: list[Callback] = [augmenting(plan, augment)]
    if training:
        data.decode = choose_decoding(plan, augment, data.train_files, on_gpu=data.pins())
        plan.config["data"]["decode"] = data.decode
    if training and (data.balance == "weights" or augment.mixes):
        keep_rows_apart(head.loss if isinstance(head, LinearHead) else head)
    data.read(training)
    if training and data.multi_label and isinstance(head, LinearHead):
        head.start_from(torch.from_numpy(data.class_shares()))
    _resolve_auto_epochs(plan, trainer, len(data.training_batches()) if training else _MIN_STEPS)
    finetuning = _finetuning(plan, backbone, len(data.class_names))
    if finetuning and finetuning.part is backbone and not plan.checkpoint:
        callbacks.append(LinearProbe(augment))

    description = f"Validating on {len(data.val_set):,} images."
    if training:
        start = "pretrained" if plan.config["backbone"].get("pretrained") else "random"
        start = "saved" if plan.checkpoint else start
        several = ", any number to an image," if data.multi_label else ""
        description = (
            f"Training on {len(data.train_set):,} images of {len(data.class_names):,} classes{several} with "
            f"loss={plan.choices['loss']}, from {start} weights. {description}"
        )

    return Parts(
        task=(MultiLabelTask if data.multi_label else ClassifyTask)(
            plan.config, backbone, head, data, finetuning
        ),
        data=data,
        callbacks=callbacks,
        class_names=data.class_names,
        description=description,
        save=lambda folder: data.split.save(folder) if data.split else None,
        unreadable=lambda: data.unreadable,
        trained_on=data.overlap.after_training(),
        validation=data.overlap.validation,
    )


def _resolve_auto_epochs(plan: Plan, trainer: Trainer, batches_per_epoch: int) -> None:
    """A small set's run is stretched, with its warm-up and validations. The plan gets the numbers too."""
    node, schedule = plan.config["trainer"], plan.config["schedule"]
    if node["max_epochs"] != "auto":
        return
    steps = _EPOCHS * math.ceil(batches_per_epoch / trainer.accumulate_grad_batches)
    stretch, typed = math.ceil(_MIN_STEPS / steps), list(map(key_of, plan.overrides))
    node["max_epochs"] = _EPOCHS * stretch
    set_max_epochs(trainer, node["max_epochs"])
    if (
        "trainer.check_val_every_n_epoch" not in typed
        and node["val_check_interval"] is None
        and node["check_val_every_n_epoch"] == 1
    ):
        node["check_val_every_n_epoch"] = trainer.check_val_every_n_epoch = stretch
    if "schedule.warmup_epochs" not in typed and "warmup_epochs" in schedule:
        schedule["warmup_epochs"] *= stretch


def _finetuning(plan: Plan, backbone: nn.Module, classes: int) -> Finetuning | None:
    """For a pretrained trunk, and for the layers after it too if the probe fits them."""
    if not (isinstance(backbone, TimmEmbedder) and plan.config["backbone"].get("pretrained")):
        if typed := typed_keys(plan, "finetune"):
            raise UserError(f"{typed[0]} is for backbone=pretrained. Leave it out.")
        return None
    tuning = dict(plan.config["finetune"])
    return Finetuning(
        backbone if tuning.pop("probe") and classes <= MAX_CLASSES else backbone.trunk, **tuning
    )


def preview(plan: Plan) -> None:
    sizes = ImageSizes.of(plan.config)
    draw_preview(plan, lambda size: load_digits(size)[0], sizes, _preview_sources, whole_photos)


def _preview_sources(plan: Plan, root: Path) -> Iterator[Source]:
    sets = LabelledSets(plan.config["data"]["multi_label"])
    if not (source := sets.table_parts(root)[0]):
        return labelled_sources(plan, root)
    files = sets.find_images(source)
    order = np.random.default_rng(plan.config["seed"]).permutation(len(files))
    return (file_source(Path(files.path(index))) for index in order)
