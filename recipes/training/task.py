"""The training logic that all recipes share."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from hydra.utils import get_object
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim import Optimizer

from fulgurite import MagFaceLoss

from ..backbones.iresnet import IResNet
from ..config.instantiate import blame, build
from ..tracking.plots import contact_sheet
from ..tracking.report import Report
from .acceleration import Acceleration
from .callbacks.finetuning import Finetuning, pretrained_part
from .trainer import has_loss_scaler

log = logging.getLogger(__name__)


class Task(LightningModule):
    """Optimizer, schedule, clipping and seeding around a backbone.

    A subclass returns ``{"loss": ...}`` from ``training_step``, with further scalars where
    ``is_logging_step()``, and sets ``report`` in ``on_validation_epoch_end``.
    """

    monitor = "accuracy"  # best.ckpt has the highest

    def __init__(self, config: Mapping[str, Any], backbone: nn.Module) -> None:
        super().__init__()
        self.config, self.backbone, self.report = config, backbone, Report()
        self.keeps_optimizer_state = True
        self._step = 0  # the optimizer steps taken before this batch
        self._resumed: dict[str, Any] | None = None
        self._optimizer = build("optimizer", config["optimizer"])
        self._schedule = build("schedule", config["schedule"])
        with blame("optimizer"):  # a rehearsal, so that bad values are refused before anything is written
            rehearsal = self._optimizer([nn.Parameter(torch.zeros(1))])
        with blame("schedule"):
            self._schedule(rehearsal, total_steps=1, steps_per_epoch=1)
        self._reference_batch = config.get("reference_batch")
        self._sums_gradients = config.get("sum_gradients", False)
        if isinstance(backbone, IResNet) and _learns_norms(config):
            backbone.features.weight.requires_grad_()
        self._acceleration = Acceleration(config)
        self._finetuning: Finetuning | None = None
        if "finetune" in config:
            part = pretrained_part(config, backbone)
            self._finetuning = Finetuning(part, **config["finetune"])

    def configure_callbacks(self) -> list[Callback]:
        return [self._acceleration, *filter(None, [self._finetuning])]

    @property
    def step_in_hand(self) -> int:
        """The optimizer step, from 1, that this batch belongs to."""
        return self._step + 1

    def is_last_step(self) -> bool:
        """Whether training ends with the batch just finished."""
        trainer = self.trainer
        return self._ends_last_epoch() or trainer.should_stop or trainer.global_step == trainer.max_steps

    def is_logging_step(self) -> bool:
        """Whether this batch's figures are read back to the host; the last of a run always are."""
        trainer = self.trainer
        number = trainer.fit_loop.total_batch_idx + 1
        every = trainer.log_every_n_steps * trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        return number % every == 0 or self._ends_last_epoch() or self.step_in_hand == trainer.max_steps

    def _ends_last_epoch(self) -> bool:
        return self.trainer.is_last_batch and self.trainer.current_epoch + 1 == self.trainer.max_epochs

    def lr_factors(self) -> dict[nn.Module, float]:
        """The parts that learn at another rate than ``optimizer.lr``, and their rates over it."""
        tuning = self._finetuning
        return {tuning.part: tuning.lr_factor} if tuning and tuning.part is not None else {}

    def numbered_parameters(self) -> list[nn.Parameter]:
        """Those that learn, in the order in which checkpoints hold their moments."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def current_lr(self) -> float:
        """What scaling and the schedule have made of ``optimizer.lr``."""
        groups = self.trainer.optimizers[0].param_groups
        return next(group["lr"] for group in groups if "lr_factor" not in group)

    def batch_plot(self, batch: Any) -> Image:
        """A sheet of the augmented images that the model is about to see."""
        augment = self.config["augment"]
        return contact_sheet(batch[0], mean=augment["mean"], std=augment["std"])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._step = self.global_step
        # Dropout then depends on the position in the run, not on where the process started.
        position = (self.config["seed"], self.global_rank, self.current_epoch, batch_idx)
        torch.manual_seed(hash(position) % 2**63)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.is_last_step():  # makes Lightning validate now, whatever the usual interval
            self.trainer.check_val_every_n_epoch = 1
            self.trainer.should_stop = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["batches_per_epoch"] = self.trainer.num_training_batches

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resumed = checkpoint
        # Between steps it is saved before the batch counts as completed. Lightning loses count on that.
        counters = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counter in (counters["total"], counters["current"]):
            counter["completed"] = counter["processed"]
        checkpoint["lr_schedulers"] = []  # rebuilt from the step, so that overrides reach it
        if not self.keeps_optimizer_state:
            checkpoint["optimizer_states"] = []
        if checkpoint["optimizer_states"] and isinstance(self.backbone, IResNet):
            # Moments go by number, so the last norm's scale learns only if it has in this run so far.
            saved = sum(len(group["params"]) for group in checkpoint["optimizer_states"][0]["param_groups"])
            scale = self.backbone.features.weight.requires_grad_(False)
            scale.requires_grad_(saved > len(self.numbered_parameters()))

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Lightning has divided ``loss`` by the batches of a step."""
        summed = self._summed_batches()
        super().backward(loss if summed == 1 else loss * summed, *args, **kwargs)

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        """The ``optimizer`` group's, over these groups of parameters."""
        options = {}
        # A fused optimizer unscales fp16 gradients itself, after they would have been clipped.
        scaled = has_loss_scaler(self.trainer)
        if self.config["optimizer"].get("fused", False) is None and self.device.type == "cuda" and not scaled:
            options["fused"] = True
        return self._optimizer(groups, **options)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trainer, optimizer = self.trainer, self.build_optimizer(self._parameter_groups())
        self._scale_rates(optimizer)
        trainer.fit_loop.setup_data()  # counts the batches
        total_steps = int(trainer.estimated_stepping_batches)
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        first_step = 0
        if self._resumed:
            epochs, batches = _reposition(self._resumed, int(trainer.num_training_batches))
            first_step = epochs * per_epoch + math.ceil(batches / trainer.accumulate_grad_batches)
            if total_steps == trainer.max_steps:  # which counts steps of the old size too
                total_steps += first_step - self._resumed["global_step"]
        scheduler = self._schedule(
            optimizer, total_steps=total_steps, steps_per_epoch=per_epoch, first_step=first_step
        )
        if self._resumed:
            _keep_settings(optimizer, self._resumed)
            self._resumed = None
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """A part keeps a group of its own at any rate: fused SGD needs all of a group to start together."""
        factors, lr = self.lr_factors(), self.config["optimizer"].get("lr")
        parts = {p: part for part in factors for p in part.parameters()}
        groups = []
        for part, run in itertools.groupby(self.numbered_parameters(), parts.get):
            factor = 1 if part is None else factors[part]
            rate = {} if factor == 1 else {"lr": factor * lr, "lr_factor": factor}
            groups.append({"params": list(run), **rate})
        return groups

    def _images_a_step(self) -> int:
        trainer = self.trainer
        return self.config["data"]["batch_size"] * trainer.world_size * trainer.accumulate_grad_batches

    def _summed_batches(self) -> float:
        """A step's gradient over its images' mean. Batches that only make up ``reference_batch`` are one."""
        if not self._sums_gradients:
            return 1
        batches, reference = self.trainer.accumulate_grad_batches, self._reference_batch
        return batches if reference is None else min(max(self._images_a_step() / reference, 1), batches)

    def _scale_rates(self, optimizer: Optimizer) -> None:
        """In proportion to the images averaged. The settings keep the unscaled rate, for other devices."""
        images, reference = round(self._images_a_step() / self._summed_batches()), self._reference_batch
        if reference in (None, images):
            return
        for group in optimizer.param_groups:
            group["lr"] *= images / reference
        log.info(
            "A step averages %d images, so optimizer.lr is scaled by %d/%d (reference_batch).",
            *(images, images, reference),
        )

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if gradient_clip_val:
            clip = (
                nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
            )
            clip(self.backbone.parameters(), gradient_clip_val)


def _learns_norms(config: Mapping[str, Any]) -> bool:
    """Whether the loss is MagFace, whose norms go up to 110. A BatchNorm of fixed scale holds them at √D."""
    if "margin" not in config:
        return False
    with blame("margin"):
        return get_object(config["margin"]["_target_"]) is MagFaceLoss


def _reposition(checkpoint: dict[str, Any], batches_per_epoch: int) -> tuple[int, int]:
    """Give the whole epochs and the further batches done, in this run's batches.

    After a change of batch size or device count, Lightning's counters are moved to the same share of
    the same epoch, before it restores them.
    """
    counters = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    total, current = counters["total"], counters["current"]
    epochs = (total["processed"] - current["processed"]) // checkpoint["batches_per_epoch"]
    batches = current["processed"] * batches_per_epoch // checkpoint["batches_per_epoch"]
    for counter, processed in ((total, epochs * batches_per_epoch + batches), (current, batches)):
        shift = processed - counter["processed"]
        counter.update({stage: count + shift for stage, count in counter.items()})
    return epochs, batches


def _keep_settings(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """Leave Lightning only the moments to restore: rate, decay and momentum come from this run's settings.

    torch's optimizers and the centres' own number the parameters alike, so each takes the other's moments.
    """
    for saved in checkpoint["optimizer_states"]:
        saved["param_groups"] = optimizer.state_dict()["param_groups"]
