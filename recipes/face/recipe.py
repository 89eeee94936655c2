"""Build the face recipe's task and data from its settings."""

import copy
import logging
from pathlib import Path

import torch
from lightning import Callback, Trainer
from torch import nn

from fulgurite import Augment, MarginWarmup

from ..backbones import IResNet, MobileFaceNet
from ..config.instantiate import build
from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..data.loading.image_sets import ImageSet
from ..inference.arguments import typed_keys
from ..inspection.preview import draw_preview
from ..training.components import augmenting, build_augment, build_backbone, build_data
from ..training.parts import Parts
from .data import FaceData, checkpoint_arguments
from .head import HeadBuilder
from .metrics import Scorer
from .photos import preview_sources
from .synthetic import unseen_faces
from .task import FaceTask

log = logging.getLogger(__name__)

_IMAGES_TO_UNFOLD = 32


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Build the task and its data. The cheap checks come before any data is read."""
    config, checkpoint, training = plan.config, plan.checkpoint, plan.command == "train"
    image_sizes, root = ImageSizes.of(config), config["data"]["root"]
    is_spare = not training and config["data"]["val_root"] and not typed_keys(plan, "data.root")
    if root and is_spare and not Path(root).exists():  # the run's own, which these images can do without
        config["data"]["root"] = None
    data = build_data(plan, trainer, image_sizes, FaceData, **checkpoint_arguments(plan))
    scorer = build("verification", config["verification"], Scorer)
    if training:
        data.check_batch_size()
        scorer.mistakes = 0
    backbone = initial_backbone(plan, image_sizes.model_input)
    augment = build_augment(plan, image_sizes, trainer.precision, backbone)
    callbacks: list[Callback] = [augmenting(plan, augment)]
    head_builder = HeadBuilder(plan, trainer)

    data.prepare(training, check_num_classes=head_builder.check_memory)
    if training and plan.source and plan.source.path.suffix.lower() == ".onnx":
        _unfold_norms(backbone, augment, data.train_set)
    if training:
        config["data"]["kind"] = data.photos.alignment.trained_on  # for the checkpoints
    class_names = checkpoint.class_names if checkpoint and not training else data.class_names
    is_built_now = not checkpoint and not head_builder.is_large(len(class_names))
    classes = len(class_names) or 1  # bare weights have none
    head = head_builder.build(classes) if is_built_now else head_builder.build_on_meta(classes)
    if warmup_epochs := config["head"]["warmup_epochs"]:
        callbacks.append(MarginWarmup(epochs=warmup_epochs))

    description = f"Verifying on {'; '.join(measured.describe() for measured in data.sets)}"
    if not data.sets:
        trainer.limit_val_batches, description = 0, "Nothing is held out or verified"
    if not data.has_training_data and (training or data.is_built_in):
        log.info("There is no data.root, so these are the built-in generated faces.")
    if training:
        sizes = f"{len(data.train_set):,} images of {len(class_names):,} identities"
        description = f"Training on {sizes}. {description}"

    return Parts(
        task=FaceTask(config, backbone, head, head_builder, data.sets, scorer),
        data=data,
        callbacks=callbacks,
        class_names=class_names,
        description=f"{description}.",
        save=data.save_split,
        unreadable=lambda: data.unreadable,
        trained_on=data.overlap.after_training(by_identity=True),
        validation=data.overlap.validation,
    )


def _unfold_norms(backbone: nn.Module, augment: Augment, images: ImageSet) -> None:
    """On images from all over the training set."""
    from ..checkpoints.onnx_iresnet import unfold_norms  # loads onnx

    chosen = torch.linspace(0, len(images) - 1, min(len(images), _IMAGES_TO_UNFOLD)).long().tolist()
    unfold_norms(
        backbone, copy.deepcopy(augment).eval()(images.pixels_at(chosen).permute(0, 3, 1, 2)).float()
    )


def preview(plan: Plan) -> None:
    draw_preview(plan, lambda size: unseen_faces(size)[2].pixels, ImageSizes.of(plan.config), preview_sources)


def initial_backbone(plan: Plan, image_size: tuple[int, int]) -> nn.Module:
    """The backbone. Without a file of weights, one that arcface_torch has too starts as ``init`` says.

    Before a BatchNorm, a step turns a convolution's weights by an angle that falls with their norm squared.
    So a published learning rate holds only with the published initialisation.
    """
    backbone = build_backbone(plan, image_size=image_size)
    if plan.source is None and plan.config["init"] == "arcface_torch":
        for module in backbone.modules():
            if isinstance(backbone, IResNet) and isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.1)
            elif isinstance(backbone, MobileFaceNet) and isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return backbone
