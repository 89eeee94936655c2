"""Build the classification recipe's task and data from its settings."""

from lightning import Trainer

from fulgurite import GPUAugmentation

from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..inspection.preview import draw_preview
from ..training.components import build_augment, build_backbone, build_data
from ..training.parts import Parts
from .data import ClassifyData
from .digits import load_digits
from .heads import build_head
from .task import ClassifyTask


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Build the task and its data.

    List the files before any download, and build the model before decoding them.
    """
    training, image_sizes = plan.command == "train", ImageSizes.of(plan.config)
    data = build_data(plan, trainer, image_sizes, ClassifyData, checkpoint=plan.checkpoint)
    data.find(training)
    backbone = build_backbone(plan, image_size=image_sizes.model_input)
    augment = build_augment(plan, image_sizes, trainer.precision, backbone)
    head = build_head(plan, len(data.class_names))
    data.read(training)

    description = f"Validating on {len(data.val_set):,} images."
    if training:
        start = "pretrained" if plan.config["backbone"].get("pretrained") else "random"
        start = "saved" if plan.checkpoint else start
        description = (
            f"Training on {len(data.train_set):,} images of {len(data.class_names):,} classes with "
            f"loss={plan.choices['loss']}, from {start} weights. {description}"
        )

    return Parts(
        task=ClassifyTask(plan.config, backbone, head, data),
        data=data,
        callbacks=[GPUAugmentation(augment)],
        class_names=data.class_names,
        description=description,
        save=lambda folder: data.split.save(folder) if data.split else None,
        unreadable=lambda: data.unreadable,
        trained_on=data.overlap.after_training(),
        validation=data.overlap.validation,
    )


def preview(plan: Plan) -> None:
    draw_preview(plan, lambda size: load_digits(size)[0], ImageSizes.of(plan.config))
