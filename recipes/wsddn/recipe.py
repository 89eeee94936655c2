"""Build the detection recipe's task and data from its settings."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
from lightning import Trainer

from fulgurite._compat.lightning import find_unused_parameters, set_max_epochs

from ..config.planning import Plan
from ..training.parts import Parts
from .annotations.collection import read_collection
from .builder import Model, answering_stage, build_model
from .data import DetectionData, limited
from .proposals.source import proposals_for
from .synthetic import built_in_scenes, refuse_drawn_boxes
from .task import DetectionTask

log = logging.getLogger(__name__)

# trainer.max_epochs=auto gives the first stage so many steps, within that range of epochs; alone, twice that.
_GPU_STEPS, _CPU_STEPS, _AUTO_EPOCHS = 320, 200, (4, 100)
_AUTO_VALIDATIONS = 4


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Build the task and its data.

    Read the tags before any download, and build the model before the long search for proposals.
    """
    config, training = plan.config, plan.command == "train"
    proposals = None
    if config["data"]["root"] is None:
        refuse_drawn_boxes(config["data"])
        collection, proposals = built_in_scenes()
    else:
        collection = read_collection(config["data"], config["seed"], plan.checkpoint, command=plan.command)
    if not training and not any(photo.truth for photo in collection.train):  # CorLoc is their only use
        collection = replace(collection, train=[])
    if not config["data"]["difficult_tags"]:
        collection = replace(collection, train=[photo.without_difficult_tags() for photo in collection.train])
    device = trainer.strategy.root_device
    model = build_model(plan, len(collection.class_names), trainer.precision, device)
    model.detector.category_ids.copy_(torch.tensor(collection.category_ids))
    evaluated = None if training else answering_stage(plan, model)
    if model.student:
        find_unused_parameters(trainer)
    if evaluated and evaluated is model.student:
        proposals = None
    elif proposals is None:
        photos = [*collection.train, *collection.val]
        proposals = proposals_for(photos, config, near=collection.folder, device=device)
    data = DetectionData(config, collection, proposals, model)
    data.trainer = trainer
    batches_per_epoch = len(data.shuffled(len(collection.train)))
    _resolve_auto_epochs(plan, trainer, math.ceil(batches_per_epoch / trainer.accumulate_grad_batches))

    description = f"Validating on {len(collection.val):,} photos."
    if model.student:
        description = f"{description[:-1]}, with the {'first stage' if evaluated is model else 'student'}."
    if training:
        batches_per_epoch = limited(batches_per_epoch, trainer.limit_train_batches)
        _warn_if_too_short(trainer, model, batches_per_epoch, config["student"]["share"])
        drawn = sum(photo.drawn is not None for photo in collection.train)
        with_drawn = f", {drawn:,} with drawn boxes" if drawn else ""
        description = (
            f"Training on the tags of {len(collection.train):,} photos{with_drawn}. "
            f"Classes: {len(collection.class_names):,}. "
            f"Proposals a photo: {np.mean(list(map(len, proposals or ()))):,.0f}. "
            f"Validating on {len(collection.val):,} photos."
        )
    task = DetectionTask(config, model, data, plan.checkpoint, evaluated)
    return Parts(
        task=task,
        data=data,
        callbacks=[],
        class_names=collection.class_names,
        description=description,
        save=collection.save,
        finish=task.write_review,
        unreadable=lambda: data.unreadable,
        trained_on=collection.trained_on,
        validation=f"{collection.validation} eleven_point={config['test']['eleven_point']}",
    )


def _resolve_auto_epochs(plan: Plan, trainer: Trainer, steps_per_epoch: int) -> None:
    """Give ``trainer.max_epochs=auto`` its number, in the plan too, so that checkpoints keep it."""
    node = plan.config["trainer"]
    if node["max_epochs"] != "auto":
        return
    share, steps = plan.config["student"]["share"], _GPU_STEPS
    if trainer.strategy.root_device.type != "cuda":
        steps = _CPU_STEPS
    first = np.clip(math.ceil(steps / steps_per_epoch), *_AUTO_EPOCHS)
    epochs = round(first / (1 - share)) if share else 2 * int(first)
    node["max_epochs"] = epochs if trainer.max_steps == -1 else -1
    set_max_epochs(trainer, node["max_epochs"])
    if node["check_val_every_n_epoch"] == 1:
        node["check_val_every_n_epoch"] = trainer.check_val_every_n_epoch = epochs // _AUTO_VALIDATIONS


def _warn_if_too_short(trainer: Trainer, model: Model, batches_per_epoch: int, share: float) -> None:
    by_epochs = (trainer.max_epochs or -1) * batches_per_epoch
    by_steps, detector = trainer.max_steps * trainer.accumulate_grad_batches, model.detector
    batches = round((by_epochs if by_epochs > 0 else by_steps) * (1 - share))
    if 0 < by_steps <= batches:
        batches = by_steps
        if share:
            log.warning("trainer.max_steps ends the run before the student starts. Lower trainer.max_epochs.")
    starts = {
        "cscm": detector.context.weighting.start_batch * (detector.context.source != "none"),
        "refinement": detector.refinement.start_batch * (detector.refinement.heads > 0),
    }
    if late := [f"{group}.start_batch={start}" for group, start in starts.items() if start >= batches]:
        log.warning(
            "The first stage ends after %d batches, before %s, so its boxes will be poor.",
            batches,
            " and ".join(late),
        )
