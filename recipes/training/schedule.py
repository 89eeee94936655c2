"""Learning-rate schedules, stepped once for each optimizer step."""

import math
from collections.abc import Callable
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
    "step": lambda progress: 1.0 if progress < 4 / 7 else 0.1,  # OICR's 40,000 steps of 70,000
}


def warmup_then_decay(
    optimizer: Optimizer,
    *,
    total_steps: int,
    steps_per_epoch: int,
    decay: Literal["linear", "cosine", "constant", "step"] = "linear",
    warmup_epochs: float = 0.0,
    decay_after_warmup: bool = False,
    first_step: int = 0,
) -> LambdaLR:
    """Follow the lower of two curves: a ramp up over the warm-up, and a decay over the whole run.

    With ``decay_after_warmup`` the decay begins where the ramp ends, so the full rate is reached.
    The rate depends on the step alone, so a resumed run passes ``first_step`` and needs no saved state,
    and a run shorter than its warm-up still ends at 0, unless its decay is to begin after that.
    """
    if warmup_epochs < 0:
        raise ValueError(f"warmup_epochs must be 0 or more, not {warmup_epochs}.")
    warmup_steps, curve = max(1.0, warmup_epochs * steps_per_epoch), _DECAYS[decay]
    start = warmup_epochs * steps_per_epoch if decay_after_warmup else 0

    def factor(steps_taken: int) -> float:
        step = first_step + steps_taken
        progress = max(0, step - start) / max(1, total_steps - start)
        return min((step + 1) / warmup_steps, curve(min(1.0, progress)))

    return LambdaLR(optimizer, factor)
