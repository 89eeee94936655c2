"""The default progress bar."""

import sys
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm

from ...system import signals


class StepProgressBar(Callback):
    """One bar over all of the run's steps, and one for a validation that takes a while."""

    def __init__(self) -> None:
        self._bar = self._validation_bar = tqdm(disable=True)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        total = int(trainer.estimated_stepping_batches)
        self._bar = _new_bar(trainer, desc="Training", total=total, initial=trainer.global_step, unit="step")

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, *_: Any) -> None:
        if not signals.received():  # Ctrl-C may have closed the pipe, and the save is still to come
            self._bar.update(trainer.global_step - self._bar.n)
        if outputs and task.is_logging_step():
            loss = trainer.callback_metrics["train/loss"]
            self._bar.set_postfix_str(f"epoch {trainer.current_epoch + 1}, loss {loss:.3f}", refresh=False)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._bar.close()

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        total = sum(batches) if isinstance(batches, list) else batches
        self._validation_bar = _new_bar(trainer, desc="Validating", total=total, unit="batch", delay=2)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if not signals.received():
            self._validation_bar.update()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._validation_bar.close()

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        self._validation_bar.close()
        self._bar.close()


def _new_bar(trainer: Trainer, **options: Any) -> tqdm:
    if not sys.stderr.isatty():  # in a log file every redraw stays
        options |= {"mininterval": 10, "maxinterval": 60}
    return tqdm(disable=not trainer.is_global_zero, leave=False, dynamic_ncols=True, **options)
