"""Bringing a head's margin in gradually, so that an untrained backbone does not collapse under it."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..losses.margin import MarginSoftmaxLoss
from ..ops.checks import check_count, check_number
from .base import Callback


class MarginWarmup(Callback):
    """Warm up the margin of every :class:`MarginSoftmaxLoss` in the module, linearly from none to all.

    The head's ``strength`` moves once an optimizer step, and follows from the Trainer's own counts, so a
    resumed run carries on where it stopped. Validation has the whole margin, which keeps its losses
    comparable, and so has the head once ``fit`` ends.

    Args:
        steps: The ``global_step`` from which the margin is whole.
        epochs: Or the epochs that it takes, which may be a fraction.
    """

    def __init__(self, *, steps: int | None = None, epochs: float | None = None) -> None:
        if steps is not None and epochs is None:
            check_count("steps", steps)
        elif epochs is not None and steps is None:
            check_number("epochs", epochs, above=0)
        else:
            raise ValueError(f"MarginWarmup takes one of steps and epochs, got {steps=} and {epochs=}.")
        self.steps, self.epochs = steps, epochs
        self._heads: list[MarginSoftmaxLoss] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._heads = [module for module in pl_module.modules() if isinstance(module, MarginSoftmaxLoss)]
        if not self._heads:
            raise ValueError(
                f"MarginWarmup found no MarginSoftmaxLoss in {type(pl_module).__name__}. "
                "Make the head an attribute of the module, or remove the callback."
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.steps:
            self._set(trainer.global_step / self.steps)
        elif self.epochs:
            self._set(_epochs_done(trainer, batch_idx) / self.epochs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set(1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set(1)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._set(1)

    def _set(self, progress: float) -> None:
        for head in self._heads:
            head.strength = min(float(progress), 1.0)


def _epochs_done(trainer: Trainer, batch_idx: int) -> float:
    """Counted in whole optimizer steps."""
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    if math.isinf(batches):
        raise ValueError("MarginWarmup(epochs=...) needs training data with a length. Give it steps instead.")
    return trainer.current_epoch + batch_idx // accumulated / math.ceil(batches / accumulated)
