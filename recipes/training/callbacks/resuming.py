"""Keep a folder's ``last.ckpt`` when its run is resumed from an earlier checkpoint."""

import itertools
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from ...config.planning import Plan
from ...errors import UserError
from ...system import signals
from ...system.output_folder import CHECKPOINTS, LAST, atomic_copy


class KeepLaterCheckpoint(Callback):
    """Copies ``last.ckpt`` aside before the first save of a run that went back to an earlier checkpoint."""

    def __init__(self, last: Path, step: int) -> None:
        self._last, self._step, self._is_kept = last, step, False

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        if self._is_kept:
            return
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (self._last.with_stem(f"last-step{self._step}{suffix}") for suffix in suffixes)
        atomic_copy(self._last, kept := next(path for path in paths if not path.exists()))
        self._is_kept = True
        signals.say(f"The run had reached step {self._step}. That checkpoint is kept as {kept}.")


def protect_last(plan: Plan, folder: Path) -> list[Callback]:
    """The first rank's callbacks that keep the folder's latest step. Call it while holding the lock."""
    last, resumed = folder / CHECKPOINTS / LAST, plan.checkpoint
    step = _step_of(last)
    if step is None or (resumed and step == resumed.step):
        return []
    if resumed is None or resumed.path.name == LAST:
        raise UserError(
            f"Another process took {folder} to step {step} while this one was starting.\n"
            "Repeat the command to continue from there."
        )
    return [KeepLaterCheckpoint(last, step)] if step > (resumed.step or 0) else []


def _step_of(path: Path) -> int | None:
    """None if the file is missing or damaged. Its tensors are not read."""
    try:
        return int(torch.load(path, map_location="cpu", weights_only=True, mmap=True)["global_step"])
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception:  # damage surfaces as any of a dozen types
        return None
