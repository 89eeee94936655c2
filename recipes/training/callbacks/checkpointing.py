"""Save ``last.ckpt`` and ``best.ckpt``: after a validation, on a timer, and before stopping for a signal."""

import logging
import math
import signal
import time
import warnings
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from fulgurite._compat.lightning import (
    call_after_step_logging,
    call_before_fit_loop,
    run_validation,
    skip_finished_epoch,
    validation_follows,
)

from ...checkpoints.checkpoint import FORMAT, read_checkpoint
from ...config.planning import Plan
from ...errors import Stopped, UserError
from ...system import signals
from ...system.output_folder import BEST, CHECKPOINTS, LAST, START, atomic_copy, numbered
from ...tracking.run_logger import RunLogger
from ..distributed.collectives import all_reduce_max
from ..parts import Parts
from .divergence import diverged

log = logging.getLogger(__name__)


class RunCheckpoints(Checkpoint):
    """Writes ``last.ckpt``, and ``best.ckpt`` when the task's monitor is at its best.

    Lightning runs it after all other callbacks, so the files hold their latest state. ``last.ckpt`` is
    written between optimizer steps only: half-accumulated gradients are in no checkpoint.

    Attributes:
        folder: Set on the first rank, which alone writes, once the run has claimed one.
        best: The monitor's value for ``best.ckpt``, on the first rank.
        saved_step: The step of the latest ``last.ckpt`` that this process wrote.
        same_validation: False if the resumed metrics are known to be of another validation than this run's.
        later_step: That of the folder's ``last.ckpt``, if the run went back to an earlier checkpoint.
    """

    def __init__(self, plan: Plan, parts: Parts, logger: RunLogger) -> None:
        self.folder = Path()
        self.saved_step: int | None = None
        self.later_step: int | None = None
        self._logger, settings = logger, plan.saved()
        metric = parts.task.monitor.removeprefix("val/")
        self._validation = [parts.validation, metric, plan.config["trainer"].get("limit_val_batches")]
        resumed = plan.checkpoint.about if plan.checkpoint else {}
        self.same_validation = resumed.get("validation") in (None, self._validation)
        parts.task.checkpoint_info = {  # also for a user's checkpoints of weights alone
            "format": FORMAT,
            "recipe": plan.config["recipe"],
            "class_names": parts.class_names,
            "settings": settings,
            "callbacks": list(plan.config["callbacks"]),
            "trained_on": parts.trained_on.state(),
            "validation": self._validation,
        }
        self._minutes, self._since = plan.config["checkpoint_minutes"], time.monotonic()
        self.best: float | None = None
        self._best_stage = 0
        self._outdated: str | None = None  # the name to keep best.ckpt by, if other data chose it
        self._validation_due = False  # at this step, and not yet done
        self._save_due = False  # after a validation in mid-accumulation

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        call_after_step_logging(trainer, lambda: self._after_batch(trainer, task))

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        state = {"best": self.best, "best_stage": self._best_stage, "validation_due": self._validation_due}
        checkpoint["fulgurite"] = state | self._logger.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        best = self.folder / CHECKPOINTS / BEST
        if trainer.is_global_zero and best.exists():
            try:  # it is written first, so after a kill it can be ahead of last.ckpt
                saved = read_checkpoint(best)
            except UserError:
                log.warning("%s is damaged, and will be replaced.", best)
            else:
                self.best, self._best_stage = saved.about.get("best"), saved.about.get("best_stage", 0)
                if self.best is not None and saved.about.get("validation") != self._validation:
                    self.best, self._outdated = None, f"best-step{saved.step}.ckpt"
        if checkpoint["fulgurite"].get("validation_due"):
            call_before_fit_loop(trainer, lambda: _validate(trainer, task))

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        def announce(number: int) -> None:
            if trainer.is_global_zero:
                haste = " Press Ctrl-C again to stop without saving." * (number == signal.SIGINT)
                signals.say(f"Stopping once this step is saved.{haste}")

        skip_finished_epoch(trainer)
        self._since = time.monotonic()
        signals.defer(announce)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        if task.current_step and self.saved_step != trainer.global_step:  # a callback ended the run
            self._save(trainer, best=not trainer.enable_validation and self.best is None)

    def _after_batch(self, trainer: Trainer, task: Any) -> None:
        is_last = task.is_last_step()
        if task.is_accumulating and not is_last:
            return
        is_late = self._minutes is not None and time.monotonic() - self._since >= 60 * self._minutes
        number, is_late = all_reduce_max(signals.received(), is_late)
        validates = trainer.enable_validation
        self._validation_due = validates and (is_last or validation_follows(trainer))
        if number or is_late or self._save_due or (not validates and (trainer.is_last_batch or is_last)):
            self._save(trainer, best=not validates and self.best is None)
        if number and (validates or not is_last):
            raise Stopped(128 + number)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._stop_if_signalled(trainer, is_busy=True)

    def on_validation_epoch_end(self, trainer: Trainer, task: Any) -> None:
        while self._stop_if_signalled(trainer, is_busy=False):  # some ranks have more batches than others
            pass

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        self._validation_due, step, is_last = False, trainer.global_step, task.is_last_step()
        logged = trainer.callback_metrics.get(task.monitor)
        score = None if logged is None else float(logged)
        if not task.report.is_finite or all_reduce_max(not math.isfinite(score or 0))[0]:
            words = f"After step {step}, the model's outputs are not finite, so that step was not saved."
            if is_last:
                raise diverged(words, trainer)
            log.warning(words)  # fp16 can overflow on BatchNorm's early statistics, and recover
            return
        if score is None and not task.report.lines:
            warnings.warn(
                f"{task.monitor} is not logged, so {BEST} is the latest. Set the task's monitor.",
                stacklevel=1,
            )
        if task.stage > self._best_stage:
            self.best, self._best_stage = None, task.stage
        sign = 1 if task.monitor_mode == "max" else -1
        is_better = self.best is None or (score is not None and sign * score >= sign * self.best)
        is_best = trainer.is_global_zero and is_better and task.stage == self._best_stage
        if is_best:
            self.best = score
        if is_last or not task.is_accumulating:
            self._save(trainer, best=is_best)
            if (number := all_reduce_max(signals.received())[0]) and not is_last:
                raise Stopped(128 + number)
        else:
            self._save_due = True
            if all_reduce_max(is_best)[0]:
                self._keep_outdated_best()
                trainer.save_checkpoint(self.folder / CHECKPOINTS / BEST, weights_only=False)

    def _keep_outdated_best(self) -> None:
        if self._outdated:
            best = self.folder / CHECKPOINTS / BEST
            kept = best.rename(best.with_name(self._outdated))
            log.info("%s was not chosen by this validation, and is kept as %s.", BEST, kept.name)
            self._outdated = None

    def _keep_later_checkpoint(self, last: Path) -> None:
        if step := self.later_step:
            kept = next(path for path in numbered(last.with_stem(f"last-step{step}")) if not path.exists())
            atomic_copy(last, kept)
            signals.say(f"The run had reached step {step}. That checkpoint is kept as {kept}.")
            self.later_step = None

    def _stop_if_signalled(self, trainer: Trainer, *, is_busy: bool) -> bool:
        """Leave a validation for the resumed run to do. Gives whether any rank is still at work on it."""
        if not self._validation_due:
            return False
        number, anyone_is_busy = all_reduce_max(signals.received(), is_busy)
        if number:
            self._save(trainer, best=False)
            raise Stopped(128 + number)
        return bool(anyone_is_busy)

    def _save(self, trainer: Trainer, *, best: bool) -> None:
        """``best.ckpt`` comes first: after a kill between the two, the resumed run earns it again."""
        last = self.folder / CHECKPOINTS / LAST
        self._keep_later_checkpoint(last)
        if best:
            self._keep_outdated_best()
        trainer.save_checkpoint(last.with_name(BEST) if best else last, weights_only=False)
        if trainer.is_global_zero:
            if best:
                atomic_copy(last.with_name(BEST), last)
            (self.folder / START).unlink(missing_ok=True)
        all_reduce_max(0)  # no rank leaves before the files are whole
        self.saved_step, self._save_due, self._since = trainer.global_step, False, time.monotonic()


def _validate(trainer: Trainer, task: Any) -> None:
    """Make up for the validation that a stop cut off."""
    if trainer.enable_validation:
        trainer.should_stop = task.is_last_step()
        run_validation(trainer)
