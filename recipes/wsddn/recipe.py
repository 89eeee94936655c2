"""Build the detection recipe's task and data from its settings."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
from lightning import Trainer

from fulgurite._compat.lightning import set_max_epochs

from ..config.planning import Plan
from ..training.parts import Parts
from .annotations.collection import read_collection
from .builder import Model, build_model
from .data import DetectionData
from .proposals.source import proposals_for
from .synthetic import built_in_scenes
from .task import DetectionTask

log = logging.getLogger(__name__)

_AUTO_STEPS, _AUTO_EPOCHS = 800, (6, 100)  # at least so many steps, within that range of epochs
_AUTO_VALIDATIONS = 6


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Build the task and its data.

    Read the tags before any download, and build the model before the long search for proposals.
    """
    config, training = plan.config, plan.command == "train"
    proposals = None
    if config["data"]["root"] is None:
        collection, proposals = built_in_scenes()
    else:
        collection = read_collection(config["data"], config["seed"], plan.checkpoint, command=plan.command)
    if not training and not any(photo.truth for photo in collection.train):  # CorLoc is their only use
        collection = replace(collection, train=[])
    if not config["data"]["difficult_tags"]:
        collection = replace(collection, train=[photo.without_difficult_tags() for photo in collection.train])
    model = build_model(plan, len(collection.class_names), trainer.precision)
    model.detector.category_ids.copy_(torch.tensor(collection.category_ids))
    photos = [*collection.train, *collection.val]
    proposals = proposals or proposals_for(photos, config, near=collection.folder)
    data = DetectionData(config, collection, proposals, model)
    data.trainer = trainer
    batches_per_epoch = len(data.shuffled(len(collection.train)))
    _resolve_auto_epochs(plan, trainer, math.ceil(batches_per_epoch / trainer.accumulate_grad_batches))

    description = f"Validating on {len(collection.val):,} photos."
    if training:
        _warn_if_too_short(trainer, model, batches_per_epoch)
        description = (
            f"Training on the tags of {len(collection.train):,} photos. "
            f"Classes: {len(collection.class_names):,}. "
            f"Proposals a photo: {np.mean(list(map(len, proposals))):,.0f}. {description}"
        )
    return Parts(
        task=DetectionTask(config, model, data, plan.checkpoint),
        data=data,
        callbacks=[],
        class_names=collection.class_names,
        description=description,
        save=collection.save,
        unreadable=lambda: data.unreadable,
        trained_on=collection.trained_on,
        validation=f"{collection.validation} eleven_point={config['test']['eleven_point']}",
    )


def _resolve_auto_epochs(plan: Plan, trainer: Trainer, steps_per_epoch: int) -> None:
    """Give ``trainer.max_epochs=auto`` its number, in the plan too, so that checkpoints keep it."""
    node = plan.config["trainer"]
    if node["max_epochs"] != "auto":
        return
    epochs = int(np.clip(math.ceil(_AUTO_STEPS / steps_per_epoch), *_AUTO_EPOCHS))
    node["max_epochs"] = epochs if trainer.max_steps == -1 else -1
    set_max_epochs(trainer, node["max_epochs"])
    if node["check_val_every_n_epoch"] == 1:
        node["check_val_every_n_epoch"] = trainer.check_val_every_n_epoch = epochs // _AUTO_VALIDATIONS


def _warn_if_too_short(trainer: Trainer, model: Model, batches_per_epoch: int) -> None:
    epochs = trainer.max_epochs or -1
    limits = [epochs * batches_per_epoch, trainer.max_steps * trainer.accumulate_grad_batches]
    batches, detector = min(limit for limit in limits if limit > 0), model.detector
    starts = {
        "cscm": detector.context.weighting.start_batch * (detector.context.source != "none"),
        "refinement": detector.refinement.start_batch * (detector.refinement.heads > 0),
    }
    if late := [f"{group}.start_batch={start}" for group, start in starts.items() if start >= batches]:
        log.warning(
            "The run ends after %d batches, before %s, so its boxes will be poor.",
            batches,
            " and ".join(late),
        )
