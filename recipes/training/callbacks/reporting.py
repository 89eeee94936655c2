"""The callback that reads figures off a running task, shows progress and writes the summary."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from ...system import signals
from ...tracking.overlays import BoxReport
from ...tracking.report import TRAIN_SET, Report
from ...tracking.run_logger import RunLogger
from ..task import Task

_PICTURE_SECONDS = 300  # between charts, which take longer to draw than a small validation takes to run


class Tracker(Callback):
    """Waits for the device on logging steps and after validations, never otherwise.

    Attributes:
        journal: None on all ranks but the first.
        figures: The latest value of everything logged: what ``metrics.json`` holds.
        keeps_untrained: Whether a checkpoint's figure from before training compares with this run's.
    """

    def __init__(self, unreadable: Callable[[], list[str]], *, progress: bool) -> None:
        self.run_logger: RunLogger | None = None
        self.figures: dict[str, float] = {}
        self.steps_taken, self.keeps_untrained = 0, True
        self._lines: list[str] = []
        self._unreadable, self._progress = unreadable, progress
        self._bar = self._validation_bar = tqdm(disable=True)
        self._images, self._seconds, self._lr = 0, 0.0, 0.0
        self._since = self._drawn = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.figures, "lines": self._lines}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.figures, self._lines = state["figures"], state["lines"]
        if not self.keeps_untrained:
            self.figures = {name: x for name, x in self.figures.items() if not name.startswith("untrained/")}

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        total = int(trainer.estimated_stepping_batches)
        if not trainer.enable_validation and trainer.global_step < total:  # a resumed run's would go stale
            self._forget_validation()
        self._bar = self._new_bar(desc="Training", total=total, initial=trainer.global_step, unit="step")
        self._since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        self._lr = task.current_lr()
        if self.run_logger and self.steps_taken == 0:
            self.run_logger.show("augmented", task.batch_plot(batch), trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.steps_taken += 1
        self._images += len(batch[0]) * trainer.world_size
        if not signals.received():  # Ctrl-C may have closed the pipe, and the save is still to come
            self._bar.update(trainer.global_step - self._bar.n)
        if not task.is_logging_step():
            return
        scalars = torch.stack([value.detach().float() for value in outputs.values()])
        figures = dict(zip(outputs, trainer.strategy.reduce(scalars).tolist(), strict=True))
        figures["loss"] *= trainer.accumulate_grad_batches  # Lightning has divided it
        figures["images_per_second"] = self._images / (self._seconds + time.perf_counter() - self._since)
        figures["lr"] = self._lr
        self._images, self._seconds, self._since = 0, 0.0, time.perf_counter()
        self._record(trainer, "train", figures)
        self._bar.set_postfix_str(
            f"epoch {trainer.current_epoch + 1}, loss {figures['loss']:.3f}", refresh=False
        )

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        self._validation_bar.close()
        self._bar.close()

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        if task.device.type == "cuda":  # steps still queued belong to the training time
            torch.cuda.synchronize(task.device)
        self._seconds += (time.perf_counter() - self._since) * (self._images > 0)
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        total = sum(batches) if isinstance(batches, list) else batches
        self._validation_bar = self._new_bar(desc="Validating", total=total, unit="batch", delay=2)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if not signals.received():
            self._validation_bar.update()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._validation_bar.close()
        stage = "untrained" if trainer.sanity_checking else "val"
        self._forget_validation()
        self._lines = task.report.lines
        kept = {
            name: value
            for name, value in task.report.metrics.items()
            if stage == "val" or name == task.monitor
        }
        self._record(trainer, stage, kept)
        if stage == "val":
            self.figures |= {f"chance/{name}": each.level for name, each in task.report.chance.items()}
        if self.run_logger and stage == "val":
            self.save_metrics()
            for name, rows in task.report.tables.items():
                self.run_logger.save_table(name, rows)
            training = trainer.state.fn == "fit"
            score = task.report.metrics.get(task.monitor)
            if training and score is not None and not signals.received():
                epoch, step = trainer.current_epoch + 1, trainer.global_step
                report, name = task.report, task.monitor
                shown = report.beside_chance(name) if name in report.chance else f"{score:.4f}"
                tqdm.write(f"Epoch {epoch}, step {step}: validation {name} {shown}")
            if not training or trainer.should_stop or time.perf_counter() - self._drawn > _PICTURE_SECONDS:
                _show(task.report, self.run_logger, trainer.global_step)
                self._drawn = time.perf_counter()
        self._since = time.perf_counter()

    def save_metrics(self) -> None:
        if self.run_logger:
            self.run_logger.save_metrics(self.figures | {"unreadable_images": len(self._unreadable())})

    def summary(self, task: Task) -> list[str]:
        """The run's last words."""
        lines, figures = [], self.figures
        if "train/loss" in figures:
            speed = f"{figures['train/images_per_second']:,.0f} images a second"
            lines.append(f"Training loss {figures['train/loss']:.3f} at step {figures['step']}, {speed}")
        before, after = (figures.get(f"{stage}/{task.monitor}") for stage in ("untrained", "val"))
        if before is not None and after is not None:
            lines.append(f"Validation {task.monitor} {before:.4f} before training, {after:.4f} after")
        return [*lines, *self._lines, f"Unreadable images skipped: {len(self._unreadable())}"]

    def _forget_validation(self) -> None:
        stale = ("val/", f"{TRAIN_SET}/", "chance/")
        self.figures = {name: value for name, value in self.figures.items() if not name.startswith(stale)}
        self._lines = []

    def _record(self, trainer: Trainer, stage: str, values: dict[str, float]) -> None:
        figures = {
            name if name.startswith(f"{TRAIN_SET}/") else f"{stage}/{name}": value
            for name, value in values.items()
        }
        if trainer.state.fn == "fit" and stage != "untrained":
            figures["epoch"] = trainer.current_epoch + 1
            self.figures["step"] = trainer.global_step
        self.figures |= figures
        if self.run_logger:
            self.run_logger.log(figures, trainer.global_step)

    def _new_bar(self, **options: Any) -> tqdm:
        if not sys.stderr.isatty():  # in a log file every redraw stays
            options |= {"mininterval": 10, "maxinterval": 60}
        return tqdm(
            disable=not (self.run_logger and self._progress), leave=False, dynamic_ncols=True, **options
        )


def _show(report: Report, run_logger: RunLogger, step: int) -> None:
    for name, draw in report.plots.items():
        run_logger.show(name, draw(), step)
    for name, rows in report.tables.items():
        run_logger.show_table(name, rows, step)
    if isinstance(report, BoxReport):
        for name, overlays in report.overlays.items():
            run_logger.show_boxes(name, overlays, step)
