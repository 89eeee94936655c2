"""The one-vs-all hinge loss as a module."""

from torch import Tensor, nn

from ..ops.svm import check_svm_settings, svm_loss


class SVMLoss(nn.Module):
    """The one-vs-all hinge loss of a linear SVM: :func:`fulgurite.functional.svm_loss` as a module.

    Args:
        margin: How far each score must be from 0.
        coefficient: Multiplies the loss.
        squared: Whether to square the hinge.
        negative_label: ``"ignore"`` leaves such a row out; ``"background"`` keeps it, as of no class.
        reduction: ``"mean"`` over the rows kept, ``"sum"`` or ``"none"``.
    """

    def __init__(
        self,
        *,
        margin: float = 1.0,
        coefficient: float = 1.0,
        squared: bool = True,
        negative_label: str = "ignore",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_svm_settings(margin, coefficient, squared, negative_label, reduction)
        self.margin, self.coefficient, self.squared = float(margin), float(coefficient), bool(squared)
        self.negative_label, self.reduction = negative_label, reduction

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of ``[B, C]`` scores and ``[B]`` labels."""
        return svm_loss(
            scores,
            labels,
            margin=self.margin,
            coefficient=self.coefficient,
            squared=self.squared,
            negative_label=self.negative_label,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return f"margin={self.margin}, coefficient={self.coefficient}, squared={self.squared}"
