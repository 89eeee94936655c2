"""Log the loss, the learning rate and the speed of training."""

import time
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from fulgurite._compat.lightning import align_logging_step, drop_step_metrics


class TrainMetrics(Callback):
    """Logs the scalars that ``training_step`` returns as ``train/NAME``, averaged over the ranks.

    It waits for the device only on logging steps and before a validation. On other batches, callbacks find
    this rank's ``train/loss`` in ``trainer.callback_metrics``, still on its device.
    """

    def __init__(self) -> None:
        self._logged: dict[str, float] = {}
        self._samples, self._seconds, self._lr = 0, 0.0, 0.0
        self._since: float | None = None  # None while the clock stands

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self._start_clock()

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        self._start_clock()
        align_logging_step(trainer)
        drop_step_metrics(trainer, self._logged)
        groups = trainer.optimizers[0].param_groups
        self._logged, self._lr = {}, next((g for g in groups if "lr_factor" not in g), groups[0])["lr"]

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self._samples += task.count_samples(batch) * trainer.world_size
        if not outputs:  # the batch was skipped
            return
        accumulated = trainer.accumulate_grad_batches  # by which Lightning has divided the loss
        if not task.is_logging_step():
            loss = outputs["loss"]
            trainer.callback_metrics["train/loss"] = loss if accumulated == 1 else loss * accumulated
            return
        scalars = {name: x for name, x in outputs.items() if isinstance(x, Tensor) and x.numel() == 1}
        stacked = torch.stack([value.detach().float().squeeze() for value in scalars.values()])
        metrics = dict(zip(scalars, trainer.strategy.reduce(stacked).tolist(), strict=True))
        metrics["loss"] *= accumulated
        self._stop_clock()
        metrics |= {f"{task.sample_name}_per_second": self._samples / self._seconds, "lr": self._lr}
        self._samples, self._seconds, self._since = 0, 0.0, time.perf_counter()
        self._logged = {f"train/{name}": value for name, value in metrics.items()}
        for name, value in self._logged.items():
            task.log_floats({name: value}, prog_bar=name == "train/loss")

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        if task.device.type == "cuda":  # steps still queued belong to the training time
            torch.cuda.synchronize(task.device)
        self._stop_clock()

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        self._start_clock()

    def _start_clock(self) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def _stop_clock(self) -> None:
        if self._since is not None and self._samples:
            self._seconds += time.perf_counter() - self._since
        self._since = None
