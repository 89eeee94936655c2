"""Build the face recipe's task and data from its settings."""

import logging
from pathlib import Path

from lightning import Callback, Trainer
from torch import nn

from fulgurite import GPUAugmentation, MarginWarmup

from ..backbones.initialization import initialize
from ..config.instantiate import build
from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..data.splits.holdout import SPLIT_FILE
from ..errors import UserError
from ..inspection.preview import draw_preview
from ..training.components import build_augment, build_backbone, build_data
from ..training.parts import Parts
from .data import FaceData, checkpoint_arguments
from .head import HeadBuilder
from .metrics import Scorer
from .synthetic import unseen_faces
from .task import FaceTask

log = logging.getLogger(__name__)


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Build the task and its data. The cheap checks come before any data is read."""
    config, checkpoint, training = plan.config, plan.checkpoint, plan.command == "train"
    image_sizes = ImageSizes.of(config)
    data = build_data(plan, trainer, image_sizes, FaceData, **checkpoint_arguments(plan))
    scorer = build("verification", config["verification"], Scorer)
    backbone = initial_backbone(plan, image_sizes.model_input)
    augment = build_augment(plan, image_sizes, trainer.precision, backbone)
    head_builder = HeadBuilder(plan, trainer, **config["head"])

    data.prepare(training, check_num_classes=head_builder.check_memory)
    class_names = checkpoint.class_names if checkpoint and not training else data.class_names
    is_built_now = not checkpoint and not head_builder.is_large(len(class_names))
    classes = len(class_names) or 1  # bare weights have none
    head = head_builder.build(classes) if is_built_now else head_builder.build_on_meta(classes)
    callbacks: list[Callback] = [GPUAugmentation(augment)]
    if head_builder.warmup_epochs:
        callbacks.append(MarginWarmup(epochs=head_builder.warmup_epochs))

    description = f"Verifying on {'; '.join(measured.describe() for measured in data.sets)}"
    if not data.sets:
        trainer.limit_val_batches, description = 0, "Nothing is held out or verified"
    if not data.has_training_data and (training or data.is_built_in):
        log.info("There is no data.root, so these are the built-in generated faces.")
    if training:
        sizes = f"{len(data.train_set):,} images of {len(class_names):,} identities"
        description = f"Training on {sizes}. {description}"

    def save(folder: Path) -> None:
        has_validation = data.val_root or data.val_dataset or data.pairs
        may_hold_out = data.has_training_data and data.verification and not has_validation
        if may_hold_out and (folder / "pairs.txt").exists() and not (folder / SPLIT_FILE).exists():
            raise UserError(f"The run could overwrite {folder / 'pairs.txt'}. Choose another output_dir.")
        data.save_split(folder)

    return Parts(
        task=FaceTask(config, backbone, head, head_builder, data.sets, scorer),
        data=data,
        callbacks=callbacks,
        class_names=class_names,
        description=f"{description}.",
        save=save,
        unreadable=lambda: data.unreadable,
        trained_on=data.overlap.after_training(by_identity=True),
        validation=data.overlap.validation,
    )


def preview(plan: Plan) -> None:
    draw_preview(plan, lambda size: unseen_faces(size)[2].pixels, ImageSizes.of(plan.config))


def initial_backbone(plan: Plan, image_size: tuple[int, int]) -> nn.Module:
    """The backbone. Without a file of weights, it starts as ``init`` says."""
    backbone = build_backbone(plan, image_size=image_size)
    if plan.source is None:
        initialize(backbone, plan.config["init"])
    return backbone
