"""AdamW on the class centres."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw

from ..losses.margin import MarginSoftmaxLoss
from ..ops.checks import check_number, checked_numbers
from ..ops.margin_softmax.low_rank_grad import SummedGradient
from .base import CenterOptimizer


class CenterAdamW(CenterOptimizer):
    """AdamW for a margin head's class centres, a chunk at a time. It is used as :class:`CenterSGD` is.

    Args:
        head: The head itself, not its parameters.
        lr: The learning rate.
        betas: As for ``torch.optim.AdamW``.
        eps: As for torch's.
        weight_decay: As for torch's.
        backbone: The optimizer of all other parameters, which this one then steps, zeroes and saves too.
        sparse: With a ``sample_rate``, only the sampled rows and their moments change. The bias correction
            counts every step, as in Partial FC.
    """

    _torch_optimizer = AdamW
    _fixed: ClassVar[dict[str, Any]] = {"amsgrad": False, "maximize": False}

    def __init__(
        self,
        head: MarginSoftmaxLoss,
        *,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        backbone: Optimizer | None = None,
        sparse: bool = True,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            check_number(name, value, at_least=0)
        pair = checked_numbers("betas", betas, at_least=0)
        if len(pair) != 2 or max(pair) >= 1:
            raise ValueError(f"betas must be two numbers below 1, got {betas!r}.")
        super().__init__(head, settings | {"betas": pair}, backbone, moments=2, sparse=sparse)

    @torch.no_grad()
    def _step_centers(self, gradient: SummedGradient | None, dense: Tensor | None) -> None:
        group, centers = self.param_groups[0], self.head.centers
        moments, state = [self._moment(name) for name in ("exp_avg", "exp_avg_sq")], self.state[centers]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=centers.device)
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings["beta1"], settings["beta2"] = group["betas"]
        settings["amsgrad"] = settings["maximize"] = False
        for total, rows, exp_avg, exp_avg_sq in self._each_chunk(gradient, dense, *moments):
            steps, fused = [state["step"].clone()], centers.is_contiguous()
            adamw([rows], [total], [exp_avg], [exp_avg_sq], [], steps, fused=fused, **settings)
        state["step"] += 1
