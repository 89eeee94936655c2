"""SGD with momentum on the class centres."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from ..kernels import margin_softmax as kernels
from ..losses.margin import MarginSoftmaxLoss
from ..ops.checks import check_flag, check_number
from ..ops.margin_softmax.chunk_loop import FusedChunkLoop
from ..ops.margin_softmax.low_rank_grad import SummedGradient
from .base import CenterOptimizer
from .rounding import round_stochastically

Settings = tuple[float, float, float]  # the learning rate, the momentum and the weight decay


class CenterSGD(CenterOptimizer):
    """SGD for a margin head's class centres, which never forms their dense gradient.

    The result is ``torch.optim.SGD``'s. The backward pass keeps only the gradient's two low-rank factors.
    ``step`` multiplies them out a chunk at a time, and applies weight decay and momentum in the same pass.

    Args:
        head: The head itself, not its parameters.
        lr: The learning rate.
        momentum: As for torch's.
        weight_decay: As for torch's.
        nesterov: As for torch's, though without the single pass.
        backbone: The optimizer of all other parameters, which this one then steps, zeroes and saves too.
        sparse: With a ``sample_rate``, only the sampled rows decay and move, as in the Partial FC paper.
            Otherwise all do, as under torch's optimizer and in arcface_torch's ``PartialFC_V2``.
        momentum_dtype: That of the centres by default. ``torch.bfloat16`` halves the momentum's memory and
            speeds up a large head. It is rounded stochastically, so the result is torch's only on average.

    Example:
        ```python
        model, head = torch.nn.Linear(64, 512), MarginSoftmaxLoss.arcface(1000, 512)
        optimizer = CenterSGD(head, lr=0.1, backbone=torch.optim.SGD(model.parameters(), lr=0.1))
        ```
    """

    _torch_optimizer = SGD
    _fixed: ClassVar[dict[str, Any]] = {"dampening": 0, "maximize": False}

    def __init__(
        self,
        head: MarginSoftmaxLoss,
        *,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        backbone: Optimizer | None = None,
        sparse: bool = True,
        momentum_dtype: torch.dtype | None = None,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in settings.items():
            check_number(name, value, at_least=0)
        check_flag("nesterov", nesterov)
        if momentum_dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(
                f"momentum_dtype must be torch.bfloat16, torch.float32 or None, got {momentum_dtype!r}."
            )
        defaults = settings | {"nesterov": nesterov}
        super().__init__(head, defaults, backbone, int(momentum > 0), sparse, momentum_dtype)

    def _step_centers(self, gradient: SummedGradient | None, dense: Tensor | None) -> None:
        group, centers = self._groups[0], self._pending.centers
        settings = float(group["lr"]), float(group["momentum"]), float(group["weight_decay"])
        buffer = self._moment("momentum_buffer") if settings[1] else None
        if (
            gradient
            and gradient.is_fused
            and dense is None
            and not group["nesterov"]
            and centers.is_contiguous()
        ):
            self._step_in_kernels(gradient, buffer, settings)
        else:
            self._step_in_torch(gradient, dense, buffer, settings)

    def _step_in_kernels(self, gradient: SummedGradient, buffer: Tensor | None, settings: Settings) -> None:
        centers, normalized = self._pending.centers, self._pending.cached_normalized()
        state, index, parts = (centers, buffer, normalized), gradient.rows.index, gradient.parts
        loop = parts[0].loop
        if (
            len(parts) == 1
            and isinstance(loop, FusedChunkLoop)
            and loop.rows.normalized is not None  # so under autocast, and without sampling
            and normalized is not None
            and buffer is not None
            and kernels.product_sgd.fits(centers, loop.labels.numel())
        ):
            grad_factor = parts[0].grad_factor.bfloat16()
            for chunk in loop.chunks:
                factors = loop.chunk_exp_logits(chunk), grad_factor
                kernels.product_sgd.multiply_and_step(
                    (centers, buffer, normalized), chunk, *factors, settings
                )
        else:
            with torch.no_grad():
                for chunk in gradient.chunks:
                    kernels.sgd.step_rows(state, index, chunk, gradient.for_normalized(chunk), settings)
        for part in parts:
            kernels.sgd.step_targets(state, part.target_grads, part.targets, settings[0])
        if index is not None and (rest := self._unsampled(gradient)):
            kernels.sgd.step_rows(state, rest.index, slice(0, rest.size), None, settings)
        self._pending.after_step(cache_updated=normalized is not None)

    @torch.no_grad()
    def _step_in_torch(
        self, gradient: SummedGradient | None, dense: Tensor | None, buffer: Tensor | None, settings: Settings
    ) -> None:
        lr, momentum, decay = settings
        for update, rows, *moments in self._each_chunk(
            gradient, dense, *([] if buffer is None else [buffer])
        ):
            update.add_(rows, alpha=decay)
            for moment in moments:
                exact = moment.to(torch.promote_types(moment.dtype, rows.dtype)).mul_(momentum).add_(update)
                if exact is not moment:
                    moment.copy_(
                        round_stochastically(exact, rows) if moment.dtype == torch.bfloat16 else exact
                    )
                update = update.add_(exact, alpha=momentum) if self._groups[0]["nesterov"] else exact
            rows.sub_(update, alpha=lr)
