"""Report a run's results: ``metrics.json``, plots, tables, a line for each validation, and the summary."""

import time
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from fulgurite._compat.lightning import run_validation, started_epochs

from ...system import signals
from ...tracking.report import TRAIN_SET
from ...tracking.run_logger import RunLogger
from ..parts import Parts

_PLOT_SECONDS = 300  # between plots, which take longer to draw than a small validation takes to run


class Reporter(Callback):
    """Runs after the user's callbacks, so that it knows when one of them has ended the run.

    It carries the logger's latest metrics through checkpoints.

    Attributes:
        has_trained: Whether this process has finished a training batch.
    """

    state_key = "Tracker"  # as checkpoints hold it

    def __init__(self, parts: Parts, logger: RunLogger, *, same_validation: bool) -> None:
        self.has_trained = False
        self._task, self._unreadable, self._logger = parts.task, parts.unreadable, logger
        self._headline = self._task.headline or self._task.monitor
        self._name = self._headline.removeprefix("val/")
        self._same_validation, self._stage = same_validation, self._task.stage
        self._lines: list[str] = []
        self._logged_step: int | None = None
        self._validated_step: int | None = None
        self._is_complete = False
        self._plotted = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self._logger.metrics, "lines": self._lines, "logged_step": self._logged_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logger.metrics, self._lines = state["figures"], state["lines"]
        self._logged_step = state.get("logged_step")
        if not self._same_validation:
            self._forget("untrained/")

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        """A resumed run repeats its epoch's closing hooks, in which callbacks look for their metrics."""
        for name, value in self._logger.metrics.items():
            if name.startswith("train/") or (name.startswith("val/") and self._same_validation):
                trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not trainer.enable_validation and trainer.global_step < trainer.estimated_stepping_batches:
            self._forget_validation()  # a resumed run's would go stale

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_global_zero and not self.has_trained and (plot := task.plot_batch(batch)):
            self._logger.log_plot("augmented", plot)

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        self.has_trained = True
        if task.stage != self._stage:  # another model has other losses
            self._stage = task.stage
            self._forget("train/")
        if task.is_logging_step():
            self._logged_step = trainer.global_step

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        self._forget_validation()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._lines, report = task.report.lines, task.report
        if trainer.sanity_checking:
            if (untrained := trainer.callback_metrics.get(self._headline)) is not None:
                self._logger.log_metrics({f"untrained/{self._name}": float(untrained)})
            return
        self._validated_step, score = trainer.global_step, self._logger.metrics.get(self._headline)
        fitting = trainer.state.fn == "fit"
        if fitting and trainer.is_global_zero and score is not None and not signals.received():
            shown = report.beside_chance(self._name) if self._name in report.chance else f"{score:.4f}"
            position = f"Epoch {started_epochs(trainer)}, step {trainer.global_step}"
            tqdm.write(f"{position}: validation {self._name} {shown}")
        self._write_report(trainer, is_last=not fitting or task.is_last_step())

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        """Finish a run that a callback stopped at the end of an epoch, after the time for validating."""
        if self._is_complete or not (self.has_trained and trainer.enable_validation):
            return
        if self._validated_step == trainer.global_step:
            task.eval()
            with torch.no_grad():
                self._write_report(trainer, is_last=True)
        else:
            run_validation(trainer)

    def save_metrics(self) -> None:
        """Write ``metrics.json``."""
        self._logger.save_metrics({"unreadable_images": len(self._unreadable())} if self._unreadable else {})

    def summary(self) -> list[str]:
        """The lines that a run ends with."""
        lines, metrics, samples = [], self._logger.metrics, self._task.sample_name
        if speed := metrics.get(f"train/{samples}_per_second"):
            loss, step = metrics["train/loss"], self._logged_step or metrics["step"]
            lines.append(f"Training loss {loss:.3f} at step {step}, {speed:,.0f} {samples} a second")
        before, after = metrics.get(f"untrained/{self._name}"), metrics.get(self._headline)
        if before is not None and after is not None:
            lines.append(f"Validation {self._name} {before:.4f} before training, {after:.4f} after")
        lines += self._lines or [f"{name} {x:.4f}" for name, x in metrics.items() if name.startswith("val/")]
        if self._unreadable:
            lines.append(f"Unreadable images skipped: {len(self._unreadable())}")
        return lines

    def _write_report(self, trainer: Trainer, *, is_last: bool) -> None:
        task, logger = self._task, self._logger
        if is_last:
            task.complete_report()
            self._lines, self._is_complete, metrics = task.report.lines, True, task.report.prefixed_metrics()
            if added := {name: value for name, value in metrics.items() if name not in logger.metrics}:
                logger.log_metrics(added)
        logger.metrics |= {f"chance/{name}": chance.level for name, chance in task.report.chance.items()}
        if not trainer.is_global_zero:
            return
        self.save_metrics()
        logger.save_tables(task.report)
        if is_last or time.perf_counter() - self._plotted > _PLOT_SECONDS:
            logger.show(task.report)
            self._plotted = time.perf_counter()

    def _forget_validation(self) -> None:
        self._forget("val/", f"{TRAIN_SET}/", "chance/")
        self._lines = []

    def _forget(self, *prefixes: str) -> None:
        logger = self._logger
        logger.metrics = {name: x for name, x in logger.metrics.items() if not name.startswith(prefixes)}
