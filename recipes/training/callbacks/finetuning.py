"""Freeze a backbone's pretrained part during the first epochs of fine-tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning import Callback, Trainer
from torch import nn

from fulgurite._compat.lightning import completed_batches

from ...errors import UserError


@dataclass(eq=False)
class Finetuning(Callback):
    """Freezes ``part``, BatchNorm's statistics included, by the position in the run, so it has no state.

    Gradients are dropped rather than switched off, as DDP cannot take on parameters in mid-run.

    Args:
        part: What is pretrained.
        frozen_epochs: For how long it stays as it is.
        lr_factor: Its learning rate afterwards, over ``optimizer.lr``.
        keep_statistics: BatchNorm's stay even then. New ones shift the features that the rest has learnt on.
    """

    part: nn.Module
    frozen_epochs: float
    lr_factor: float
    keep_statistics: bool

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.part.eval()  # until the first batch says otherwise

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        # Unlike current_epoch, the batches done stay right when a run ends in mid-epoch and resumes.
        done, _ = completed_batches(trainer)
        learns = done >= self.frozen_epochs * trainer.num_training_batches
        if self.part.training != learns:
            self.part.train(learns)
            for module in self.part.modules() if self.keep_statistics else ():
                if hasattr(module, "running_mean"):
                    module.eval()

    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Any) -> None:
        if not self.part.training:
            self.part.zero_grad(set_to_none=True)  # optimizers then skip decay and momentum too


def build_finetuning(config: Mapping[str, Any], backbone: nn.Module) -> Finetuning | None:
    """For all of a backbone that started from ``weights``. Of a timm one, the embedding layer is new."""
    tuning = config["finetune"]
    if config["weights"]:
        return Finetuning(backbone, **tuning)
    if config["backbone"].get("pretrained"):
        return Finetuning(getattr(backbone, "trunk", backbone), **tuning)
    if tuning["frozen_epochs"] or tuning["lr_factor"] != 1 or tuning["keep_statistics"]:
        raise UserError(
            "finetune: nothing is pretrained, so there is nothing to freeze or slow down.\n"
            "Add weights=backbone.pt or backbone=pretrained, or train without preset=finetune."
        )
    return None
