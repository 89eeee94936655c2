"""SGD with momentum on the class centres."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim import SGD, Optimizer

from ..kernels import margin_softmax as kernels
from ..losses.margin import MarginSoftmaxLoss
from ..ops.checks import check_flag, check_number
from ..ops.margin_softmax.low_rank_grad import SummedGradient
from .base import CenterOptimizer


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
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in settings.items():
            check_number(name, value, at_least=0)
        check_flag("nesterov", nesterov)
        super().__init__(head, settings | {"nesterov": nesterov}, backbone, int(momentum > 0), sparse)

    def _step_centers(self, gradient: SummedGradient | None, dense: Tensor | None) -> None:
        group, centers = self.param_groups[0], self.head.centers
        lr, momentum, decay = float(group["lr"]), float(group["momentum"]), float(group["weight_decay"])
        momentum_buffer = self._moment("momentum_buffer") if momentum else None
        is_simple = dense is None and not group["nesterov"] and centers.is_contiguous()
        if gradient and gradient.is_fused and is_simple:
            state = centers, momentum_buffer, self._pending.cached_normalized()
            index, settings = gradient.rows.index, (lr, momentum, decay)
            for chunk in gradient.chunks():
                kernels.sgd.step_rows(state, index, chunk, gradient.for_normalized(chunk), settings)
            for part in gradient.parts:
                kernels.sgd.step_targets(state, part.target_grads, part.targets, lr)
            if rest := self._unsampled(gradient):
                kernels.sgd.step_rows(state, rest.index, slice(0, rest.size), None, settings)
            self._pending.after_step(cache_updated=state[2] is not None)
            return
        buffers = [] if momentum_buffer is None else [momentum_buffer]
        for update, rows, *moments in self._each_chunk(gradient, dense, *buffers):
            update.add_(rows, alpha=decay)
            for moment in moments:
                moment.mul_(momentum).add_(update)
                update = update.add_(moment, alpha=momentum) if group["nesterov"] else moment
            rows.sub_(update, alpha=lr)
