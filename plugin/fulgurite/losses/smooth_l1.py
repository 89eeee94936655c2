"""The smooth L1 loss as a module."""

from torch import Tensor, nn

from ..ops.smooth_l1 import check_smooth_l1_settings, smooth_l1_loss


class SmoothL1Loss(nn.Module):
    """Smooth L1 loss with element weights: :func:`fulgurite.functional.smooth_l1_loss` as a module.

    Args:
        beta: Where the square gives way to the line; 0 gives the L1 loss.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    def __init__(self, *, beta: float = 1.0, reduction: str = "mean") -> None:
        super().__init__()
        check_smooth_l1_settings(beta, reduction)
        self.beta, self.reduction = float(beta), reduction

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute the loss of two tensors of one shape. ``weight`` broadcasts to it."""
        return smooth_l1_loss(input, target, beta=self.beta, weight=weight, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, reduction={self.reduction!r}"
