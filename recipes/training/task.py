"""The base LightningModule of all recipes."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulgurite._compat.lightning import count_training_batches, is_stopping, reposition
from fulgurite.seeding import seed_default_generators

from ..config.instantiate import blame, build
from ..tracking.report import Report
from .trainer import has_loss_scaler

log = logging.getLogger(__name__)


class Task(LightningModule):
    """A LightningModule with the optimizer, schedule and seeding of the settings, which resumes exactly.

    A subclass writes ``training_step`` and ``validation_step`` as for any LightningModule. The loss that it
    returns, and further scalars in a dict beside ``"loss"``, are logged as ``train/NAME``. It logs
    ``val/NAME`` with ``self.log``, or with ``log_report`` if it has plots or chance levels. If it overrides a
    hook that this class has, it calls ``super()``.

    Args:
        config: The run's settings, ``plan.config``.

    Attributes:
        monitor: The logged metric that chooses ``best.ckpt``, and that early stopping watches.
        monitor_mode: Whether its highest or its lowest value is best.
        headline: The metric that is printed after each validation. None takes the monitor.
        stage: Raise it when another model takes over. No earlier stage's checkpoint then stays the best.
        sample_name: As in ``train/samples_per_second``.
        report: The latest that was logged.
        current_step: The optimizer step, from 1, that this batch belongs to.
        is_accumulating: Whether further batches belong to that step.
    """

    monitor: str = "val/accuracy"
    monitor_mode: Literal["max", "min"] = "max"
    headline: str | None = None
    stage: int = 0
    sample_name: str = "samples"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config, self.report = config, Report()
        self.current_step, self.is_accumulating = 0, False
        self.keeps_optimizer_state = True
        self.checkpoint_info: dict[str, Any] = {}
        self._resumed: dict[str, Any] | None = None
        self._optimizer = build("optimizer", config["optimizer"])
        self._schedule = build("schedule", config["schedule"])
        with blame("optimizer"):  # a trial, so that bad values are refused before anything is written
            trial = self._optimizer([nn.Parameter(torch.zeros(1))])
        with blame("schedule"):
            self._schedule(trial, total_steps=1, steps_per_epoch=1)

    def log_report(self, report: Report) -> None:
        """Log a validation's metrics, plots, tables and summary, in ``on_validation_epoch_end``."""
        self.report = report
        self.log_floats(report.prefixed_metrics())

    def log_floats(self, metrics: Mapping[str, float], **options: Any) -> None:
        """``log_dict``, without rounding Python's numbers to float32 or copying them to the device."""
        for name, value in metrics.items():
            self.log(name, torch.tensor(value, dtype=torch.float64, device="cpu"), **options)

    def complete_report(self) -> None:
        """Add to ``report`` what only a run's last validation measures, if a callback ended the run early."""

    def is_logging_step(self) -> bool:
        """Whether this batch's metrics are logged, and so worth computing. A run's last always are."""
        trainer, step = self.trainer, self.current_step
        is_due = step % trainer.log_every_n_steps == 0 or step == trainer.max_steps  # type: ignore[attr-defined]
        return (is_due and not self.is_accumulating) or self._ends_last_epoch()

    def is_last_step(self) -> bool:
        """Whether training ends with the batch just finished."""
        return (
            self._ends_last_epoch() or is_stopping(self.trainer) or self.global_step == self.trainer.max_steps
        )

    def count_samples(self, batch: Any) -> int:
        """The size of a training batch, for the speed."""
        return extract_batch_size(batch)

    def plot_batch(self, batch: Any) -> Image | None:
        """Draw the first training batch, for ``pictures/augmented.png``."""
        return None

    def lr_factors(self) -> dict[nn.Module, float]:
        """The submodules that learn at another rate than ``optimizer.lr``, and their rates over it."""
        return {}

    def trained_parameters(self) -> list[nn.Parameter]:
        """The parameters that learn, in the order in which checkpoints hold their moments."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Build the ``optimizer`` of the settings over these groups of parameters."""
        options = {}
        # A fused optimizer unscales fp16 gradients itself, after they would have been clipped.
        scaled = has_loss_scaler(self.trainer)
        if self.config["optimizer"].get("fused", False) is None and self.device.type == "cuda" and not scaled:
            options["fused"] = True
        return self._optimizer(groups, **options)

    def build_scheduler(
        self, optimizer: Optimizer, total_steps: int, steps_per_epoch: int, first_step: int
    ) -> LRScheduler:
        """Build the ``schedule`` of the settings, for a run that has taken ``first_step`` steps."""
        return self._schedule(
            optimizer, total_steps=total_steps, steps_per_epoch=steps_per_epoch, first_step=first_step
        )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trainer, optimizer = self.trainer, self.build_optimizer(self._parameter_groups())
        self._scale_lr(optimizer)
        epoch_length, accumulated = count_training_batches(trainer), trainer.accumulate_grad_batches
        total_steps = int(trainer.estimated_stepping_batches)
        per_epoch = math.ceil(epoch_length / accumulated)
        resumed, self._resumed, first_step = self._resumed, None, 0
        if resumed:
            epochs, batches = reposition(resumed, resumed["batches_per_epoch"], epoch_length)
            first_step = epochs * per_epoch + math.ceil(batches / accumulated)
            if total_steps == trainer.max_steps:  # which counts steps of the old size too
                total_steps += first_step - resumed["global_step"]
        scheduler = self.build_scheduler(optimizer, total_steps, per_epoch, first_step)
        # Lightning restores only the moments: rate, decay and momentum come from this run's settings.
        for saved in resumed["optimizer_states"] if resumed else ():
            saved["param_groups"] = optimizer.state_dict()["param_groups"]
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        summed = self._summed_batches()  # Lightning has divided the loss by the batches of a step
        super().backward(loss if summed == 1 else loss * summed, *args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer, self.current_step = self.trainer, self.global_step + 1
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        self.is_accumulating = (batch_idx + 1) % trainer.accumulate_grad_batches != 0 and not ends_epoch
        # Dropout then depends on the position in the run, not on where the process started.
        position = (self.config["seed"], self.global_rank, self.current_epoch, batch_idx)
        seed_default_generators(self.device, hash(position) % 2**63)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.is_last_step():  # makes Lightning log and validate now, whatever the usual intervals
            self.trainer.check_val_every_n_epoch = 1
            self.trainer.should_stop = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["batches_per_epoch"] = self.trainer.num_training_batches
        checkpoint["fulgurite"] = self.checkpoint_info | checkpoint.get("fulgurite", {})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resumed = checkpoint
        checkpoint["lr_schedulers"] = []  # rebuilt from the step, so that overrides reach it
        if not self.keeps_optimizer_state:
            checkpoint["optimizer_states"] = []

    def _ends_last_epoch(self) -> bool:
        return self.trainer.is_last_batch and self.current_epoch + 1 == self.trainer.max_epochs

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """A part keeps a group of its own at any rate: fused SGD needs all of a group to start together."""
        factors, lr = self.lr_factors(), self.config["optimizer"].get("lr")
        parts = {p: part for part in factors for p in part.parameters()}
        groups = []
        for part, run in itertools.groupby(self.trained_parameters(), parts.get):
            factor = 1 if part is None else factors[part]
            rate = {} if factor == 1 else {"lr": factor * lr, "lr_factor": factor}
            groups.append({"params": list(run), **rate})
        return groups

    def _samples_per_step(self) -> int:
        trainer = self.trainer
        return self.config["data"]["batch_size"] * trainer.world_size * trainer.accumulate_grad_batches

    def _summed_batches(self) -> float:
        """A step's gradient over its samples' mean. Batches that only make up ``reference_batch`` are one."""
        if not self.config.get("sum_gradients"):
            return 1
        batches, reference = self.trainer.accumulate_grad_batches, self.config.get("reference_batch")
        return batches if reference is None else min(max(self._samples_per_step() / reference, 1), batches)

    def _scale_lr(self, optimizer: Optimizer) -> None:
        """In proportion to the samples averaged. The settings keep the unscaled rate, for other devices."""
        samples = round(self._samples_per_step() / self._summed_batches())
        if (reference := self.config.get("reference_batch")) in (None, samples):
            return
        for group in optimizer.param_groups:
            group["lr"] *= samples / reference
        log.info(
            "A step averages %d %s, so optimizer.lr is scaled by %d/%d (reference_batch).",
            *(samples, self.sample_name, samples, reference),
        )
