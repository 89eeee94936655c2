"""The smooth L1 loss as a module."""

from torch import Tensor, nn

from ..ops.smooth_l1 import check_smooth_l1_settings, smooth_l1_loss


class SmoothL1Loss(nn.Module):
    """:func:`fulgurite.functional.smooth_l1_loss`: torch's ``SmoothL1Loss``, with element weights."""

    def __init__(self, *, beta: float = 1.0, reduction: str = "mean") -> None:
        super().__init__()
        check_smooth_l1_settings(beta, reduction)
        self.beta, self.reduction = float(beta), reduction

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return smooth_l1_loss(input, target, beta=self.beta, weight=weight, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, reduction={self.reduction!r}"
