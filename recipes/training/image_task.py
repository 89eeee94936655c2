"""The LightningModule of the recipes that train a backbone on augmented images."""

from collections.abc import Mapping
from typing import Any

from hydra.utils import get_object
from lightning import Callback
from PIL.Image import Image
from torch import nn
from torch.optim import Optimizer

from fulgurite import MagFaceLoss
from fulgurite.models import IResNet

from ..config.instantiate import blame
from ..tracking.plots import contact_sheet
from .acceleration import Acceleration
from .callbacks.finetuning import Finetuning, build_finetuning
from .task import Task


class ImageTask(Task):
    """A ``Task`` that fine-tunes and accelerates its ``backbone``, and clips only that one's gradients.

    A batch starts with the images, normalised as the ``augment`` settings say.
    """

    sample_name = "images"

    def __init__(
        self, config: Mapping[str, Any], backbone: nn.Module, finetuning: Finetuning | None = None
    ) -> None:
        super().__init__(config)
        self.backbone = backbone
        if isinstance(backbone, IResNet) and _learns_norms(config):
            backbone.features.weight.requires_grad_()
        self._clipped: dict[nn.Module, list[nn.Parameter]] = {}  # walking a backbone takes a millisecond
        self._acceleration = Acceleration(config)
        self._finetuning = finetuning or (build_finetuning(config, backbone) if "weights" in config else None)

    def configure_callbacks(self) -> list[Callback]:
        return [self._acceleration, *filter(None, [self._finetuning])]

    def count_samples(self, batch: Any) -> int:
        return len(batch[0])

    def plot_batch(self, batch: Any) -> Image | None:
        augment = self.config["augment"]
        return contact_sheet(batch[0], mean=augment["mean"], std=augment["std"])

    def lr_factors(self) -> dict[nn.Module, float]:
        return {self._finetuning.part: self._finetuning.lr_factor} if self._finetuning else {}

    def clipped_backbone(self) -> nn.Module:
        return self.backbone

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if not gradient_clip_val:
            return
        if (backbone := self.clipped_backbone()) not in self._clipped:
            self._clipped[backbone] = list(backbone.parameters())
        clip = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
        clip(self._clipped[backbone], gradient_clip_val)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if checkpoint["optimizer_states"] and isinstance(self.backbone, IResNet):
            # Moments go by number, so the last norm's scale learns only if it has in this run so far.
            saved = sum(len(group["params"]) for group in checkpoint["optimizer_states"][0]["param_groups"])
            scale = self.backbone.features.weight.requires_grad_(False)
            scale.requires_grad_(saved > len(self.trained_parameters()))


def _learns_norms(config: Mapping[str, Any]) -> bool:
    """Whether the loss is MagFace, whose norms go up to 110. A BatchNorm of fixed scale holds them at √D."""
    if "margin" not in config:
        return False
    with blame("margin"):
        return get_object(config["margin"]["_target_"]) is MagFaceLoss
