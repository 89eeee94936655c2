"""When a run saves: after a validation, on a timer, and before it stops for a signal."""

import logging
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from ...checkpoints.checkpoint import FORMAT, Checkpoint, read_checkpoint
from ...config.planning import Plan
from ...errors import Stopped, UserError
from ...system import signals
from ...system.output_folder import BEST, CHECKPOINTS, LAST, START, atomic_copy
from ..distributed.agreement import highest
from ..parts import Parts
from .divergence import diverged

log = logging.getLogger(__name__)

_MEASURING = ("trainer.limit_val_batches", "test.eleven_point")  # settings that change what a figure means


class RunCheckpoints(Callback):
    """Writes ``last.ckpt``, and ``best.ckpt`` when the task's monitor is highest.

    ``last.ckpt`` is written between optimizer steps only: half-accumulated gradients are in no checkpoint.
    Nor is it written in the epoch-end hooks, after which a stop in mid-epoch could not be resumed.

    Attributes:
        folder: Set on the first rank, which alone writes, once the run has claimed one.
        position: Gives the journal's entries for the checkpoint.
        saved_step: The step of the latest ``last.ckpt`` that this process wrote.
    """

    def __init__(self, plan: Plan, parts: Parts) -> None:
        self.folder = Path()
        settings = plan.saved()
        self.position: Callable[[], dict[str, Any]] = dict  # the other ranks have no journal
        self._about: dict[str, Any] = {
            "format": FORMAT,
            "recipe": plan.config["recipe"],
            "class_names": parts.class_names,
            "settings": settings,
            "trained_on": parts.trained_on.state(),
            "validation": [parts.validation, parts.task.monitor, *map(settings["values"].get, _MEASURING)],
        }
        self.saved_step: int | None = None
        self._minutes, self._since = plan.config["checkpoint_minutes"], time.monotonic()
        self._best: float | None = None
        self._outdated: str | None = None  # the name to keep best.ckpt by, if other data chose it
        self._validation_due = False  # at this step, and not yet done
        self._save_due = False  # after a validation in mid-accumulation

    def validated_otherwise(self, checkpoint: Checkpoint) -> bool:
        """Whether its figures are known to be of another validation than this run's."""
        return checkpoint.about.get("validation") not in (None, self._about["validation"])

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        state = {"best": self._best, "validation_due": self._validation_due}
        checkpoint["fulgurite"] = self._about | state | self.position()

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        best = self.folder / CHECKPOINTS / BEST
        if trainer.is_global_zero and best.exists():
            try:  # it is written first, so after a kill it can be ahead of last.ckpt
                rival = read_checkpoint(best)
            except UserError:
                log.warning("%s is damaged, and will be replaced.", best)
            else:
                self._best = rival.about.get("best")
                if self._best is not None and rival.about.get("validation") != self._about["validation"]:
                    self._best, self._outdated = None, f"best-step{rival.step}.ckpt"
        if checkpoint["fulgurite"].get("validation_due"):
            _validate_before_fitting(trainer, task)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        def announce(number: int) -> None:
            if trainer.is_global_zero:
                haste = " Press Ctrl-C again to stop without saving." * (number == signal.SIGINT)
                signals.say(f"Stopping once this step is saved.{haste}")

        self._since = time.monotonic()
        signals.defer(announce)

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        loop, is_last = trainer.fit_loop, task.is_last_step()
        if loop._should_accumulate() and not is_last:
            return
        is_late = self._minutes is not None and time.monotonic() - self._since >= 60 * self._minutes
        number, is_late = highest(signals.received(), is_late)
        validates = trainer.enable_validation
        self._validation_due = validates and (
            is_last or loop.epoch_loop._should_check_val_fx(loop._data_fetcher)  # type: ignore[arg-type]
        )
        if number or is_late or self._save_due or (not validates and (trainer.is_last_batch or is_last)):
            self._save(trainer, best=not validates and self._best is None)
        if number and (validates or not is_last):
            raise Stopped(128 + number)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._heed_signal(trainer, is_busy=True)

    def on_validation_epoch_end(self, trainer: Trainer, task: Any) -> None:
        while self._heed_signal(trainer, is_busy=False):  # some ranks have more batches than others
            pass

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        self._validation_due, step, is_last = False, trainer.global_step, task.is_last_step()
        if not task.report.is_finite:
            words = f"After step {step}, the model's outputs are not finite, so that step was not saved."
            if is_last:
                raise diverged(words, trainer)
            log.warning(words)  # fp16 can overflow on BatchNorm's early statistics, and recover
            return
        score = task.report.metrics.get(task.monitor)
        is_best = trainer.is_global_zero and (
            self._best is None or (score is not None and score >= self._best)
        )
        if is_best:
            self._best = score
        if is_last or not trainer.fit_loop._should_accumulate():
            self._save(trainer, best=is_best)
            if (number := highest(signals.received())[0]) and not is_last:
                raise Stopped(128 + number)
        else:
            self._save_due = True
            if highest(is_best)[0]:
                self._keep_outdated_best()
                trainer.save_checkpoint(self.folder / CHECKPOINTS / BEST, weights_only=False)

    def _keep_outdated_best(self) -> None:
        if self._outdated:
            best = self.folder / CHECKPOINTS / BEST
            kept = best.rename(best.with_name(self._outdated))
            log.info("%s was not chosen by this validation, and is kept as %s.", BEST, kept.name)
            self._outdated = None

    def _heed_signal(self, trainer: Trainer, *, is_busy: bool) -> bool:
        """Leave a validation for the resumed run to do. Gives whether any rank is still at work on it."""
        if not self._validation_due:
            return False
        number, anyone_is_busy = highest(signals.received(), is_busy)
        if number:
            self._save(trainer, best=False)
            raise Stopped(128 + number)
        return bool(anyone_is_busy)

    def _save(self, trainer: Trainer, *, best: bool) -> None:
        """``best.ckpt`` comes first: after a kill between the two, the resumed run earns it again."""
        last = self.folder / CHECKPOINTS / LAST
        if best:
            self._keep_outdated_best()
        trainer.save_checkpoint(last.with_name(BEST) if best else last, weights_only=False)
        if trainer.is_global_zero:
            if best:
                atomic_copy(last.with_name(BEST), last)
            (self.folder / START).unlink(missing_ok=True)
        highest(0)  # no rank leaves before the files are whole
        self.saved_step, self._save_due, self._since = trainer.global_step, False, time.monotonic()


def _validate_before_fitting(trainer: Trainer, task: Any) -> None:
    """Make up for the validation that a stop cut off. Lightning has no hook here if no step is left."""
    loop = trainer.fit_loop
    fit, validation = loop.run, loop.epoch_loop.val_loop

    def validate_and_fit() -> None:
        if trainer.enable_validation:
            trainer.should_stop, trainer.validating, validation.restarting = task.is_last_step(), True, False
            validation.run()
            trainer.training, validation._has_run = True, False  # as after any restart
        fit()

    loop.run = validate_and_fit  # type: ignore[method-assign]
