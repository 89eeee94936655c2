"""SGD with momentum on the class centres."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim import SGD, Optimizer

from ..kernels import margin_softmax as kernels
from ..losses.margin import MarginSoftmaxLoss
from ..ops.checks import check_flag, check_number
from ..ops.margin_softmax.low_rank_grad import Gradient
from .base import CenterOptimizer


class CenterSGD(CenterOptimizer):
    """Gives ``torch.optim.SGD``'s result on a head's centres, without their dense gradient ever existing.

    The backward pass keeps only that gradient's factors. ``step`` multiplies them out a chunk at a time,
    and applies normalisation, decay and momentum in the same pass.

    Args:
        head: The head itself, not its parameters.
        lr, momentum, weight_decay: As for torch's.
        nesterov: Likewise, though without the single pass.
        backbone: The optimizer of all other parameters, which this one then steps, zeroes and saves too.
        sparse: With a ``sample_rate``, only the sampled rows decay and move, as in the Partial FC paper.
            Otherwise all do, as under torch's optimizer and in arcface_torch's ``PartialFC_V2``.
    """

    _counterpart = SGD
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

    def _step_centers(self, gradient: Gradient | None, dense: Tensor | None) -> None:
        group, centers = self.param_groups[0], self.head.centers
        lr, momentum, decay = float(group["lr"]), float(group["momentum"]), float(group["weight_decay"])
        velocity = self._moment("momentum_buffer") if momentum else None
        if (
            gradient
            and gradient.is_fused
            and dense is None
            and not group["nesterov"]
            and centers.is_contiguous()
        ):
            state, update = (centers, velocity, self._ledger.kept_units()), kernels.sgd
            for chunk in gradient.chunks():
                update.descend(
                    state, gradient.rows.index, chunk, gradient.for_units(chunk), (lr, momentum, decay)
                )
            for part in gradient.parts:
                update.descend_targets(state, part.target_gradients, part.targets, lr)
            if rest := self._unsampled(gradient):
                update.descend(state, rest.index, slice(0, rest.size), None, (lr, momentum, decay))
            self._ledger.note_step(with_units=state[2] is not None)
            return
        for step, rows, *moments in self._each_chunk(
            gradient, dense, *([] if velocity is None else [velocity])
        ):
            step.add_(rows, alpha=decay)
            for moment in moments:
                moment.mul_(momentum).add_(step)
                step = step.add_(moment, alpha=momentum) if group["nesterov"] else moment
            rows.sub_(step, alpha=lr)
