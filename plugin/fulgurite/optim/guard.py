"""Refuse the step of another optimizer that has centres whose gradient went to one of ours."""

import functools
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..ops.margin_softmax.low_rank_grad import PendingGradients


def refuse_foreign_step(optimizer: Optimizer, *_: Any) -> None:
    is_ours = isinstance(getattr(optimizer, "_pending", None), PendingGradients)
    if is_ours or not (pending_ids := PendingGradients.pending_ids()):
        return
    params = (p for group in optimizer.param_groups for p in group["params"])
    if any(id(p) in pending_ids and p.grad is None for p in params):
        raise RuntimeError(
            f"{type(optimizer).__name__} would not train the class centres, as an earlier CenterSGD or "
            "CenterAdamW still takes their gradient. Call that optimizer's release() first."
        )


@functools.cache
def guard_other_optimizers() -> None:
    """From now on, check the steps of all optimizers."""
    register_optimizer_step_pre_hook(refuse_foreign_step)
