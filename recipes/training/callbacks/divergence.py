"""Stop a run whose numbers are no longer finite, before any of them reaches a checkpoint."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from ...errors import UserError
from ..distributed.collectives import all_gather
from ..trainer import has_loss_scaler

_MOST_UNREAD = 200  # losses, however seldom the run logs
_OVERFLOWS_IN_A_ROW = 10  # that a loss scaler may skip
_MAY_BE_INFINITE = ("detector.thresholds",)  # measured, not learnt


class Diverged(UserError):
    """Raised on all ranks at once."""


def diverged(what: str, trainer: Trainer) -> Diverged:
    """``what``, followed by the likely causes."""
    config: Any = trainer.lightning_module.config
    causes = [f"optimizer.lr={config['optimizer'].get('lr')} is too high", "schedule.warmup_epochs too low"]
    if not trainer.gradient_clip_val:
        causes.append("trainer.gradient_clip_val is not set")
    if trainer.precision.startswith("16") or trainer.precision == "bf16-true":
        causes.append(
            f"trainer.precision={trainer.precision} overflows where bf16-mixed or 32-true would not"
        )
    return Diverged(f"{what}\nLikely causes: {', '.join(causes)}, or extreme augment or loss settings.")


class DivergenceGuard(Callback):
    """Leaves each loss on its device, and reads them all where the host has to wait anyway.

    That is on logging steps, before a validation and before a save. A save also checks what it would write.
    """

    def __init__(self) -> None:
        self._unread: list[tuple[int, Tensor]] = []
        self._streak: list[tuple[int, float]] = []  # the latest losses, while none of them is finite

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, *_: Any) -> None:
        if outputs:  # else the batch was skipped
            self._unread.append((task.current_step, outputs["loss"].detach()))
        if task.is_logging_step() or len(self._unread) >= _MOST_UNREAD:
            self._check_losses(trainer)

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        self._check_losses(trainer)

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        self._check_losses(trainer)
        if name := next(filter(None, all_gather(_first_not_finite(dict(_tensors_of(checkpoint))))), None):
            step = trainer.global_step
            raise diverged(f"After step {step}, {name} is not finite, so that step was not saved.", trainer)

    def _check_losses(self, trainer: Trainer) -> None:
        if not self._unread:
            return
        steps, losses = zip(*self._unread, strict=True)
        self._unread = []
        fault, limit = None, _OVERFLOWS_IN_A_ROW if has_loss_scaler(trainer) else 1
        for step, loss in zip(steps, torch.stack(losses).flatten().tolist(), strict=True):
            self._streak = [] if math.isfinite(loss) else [*self._streak, (step, loss)]
            if len(self._streak) >= limit:
                fault = self._streak[0]
                break
        if faults := list(filter(None, all_gather(fault))):
            step, loss = min(faults)
            raise diverged(f"The loss is {loss} at step {step}.", trainer)


def _tensors_of(checkpoint: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from (item for item in checkpoint["state_dict"].items() if item[0] not in _MAY_BE_INFINITE)
    for optimizer in checkpoint.get("optimizer_states", ()):
        for number, state in optimizer["state"].items():
            for name, value in state.items():
                yield f"the optimizer's {name} of parameter {number}", value


def _first_not_finite(values: Mapping[str, Any]) -> str | None:
    """The extremes carry a NaN along, and need no mask as large as the class centres."""
    extremes = {
        name: torch.stack([value.amin(), value.amax()])
        for name, value in values.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel()
    }
    return next((name for name, pair in extremes.items() if not all(map(math.isfinite, pair.tolist()))), None)
