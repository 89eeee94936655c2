"""The one-vs-all hinge loss of a linear support vector machine."""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from .backend import is_recorded, launcher, refuse_second_derivative, use_triton, working_dtype
from .checks import check_choice, check_flag, check_floats, check_number, checked_labels
from .early_gradient import take_early_gradient, wants_early_gradient
from .reduction import REDUCTIONS, reduce_rows


def svm_loss(
    scores: Tensor,
    labels: Tensor,
    *,
    margin: float = 1.0,
    coefficient: float = 1.0,
    squared: bool = True,
    negative_label: str = "ignore",
    reduction: str = "mean",
) -> Tensor:
    """Compute the one-vs-all hinge loss of a linear SVM.

    It pushes the label's score above ``margin``, and every other score below ``-margin``. With y = 1 at the
    label and −1 elsewhere, a row costs coefficient · Σ max(0, margin − y·x)^p.
    Unlike torch's ``multi_margin_loss``, each class is judged alone, not against the label's score.

    Args:
        scores: ``[B, C]``.
        labels: ``[B]``.
        margin: How far each score must be from 0. Exactly there, the gradient is 0.
        coefficient: Multiplies the loss.
        squared: p is 2 if true, else 1.
        negative_label: ``"ignore"`` leaves such a row out; ``"background"`` keeps it with y = −1 everywhere.
        reduction: ``"mean"`` over the rows kept, ``"sum"`` or ``"none"``.

    Returns:
        A float32 scalar, or ``[B]``; float64 for float64 scores.
    """
    check_floats("scores", scores, ("B", "C"))
    check_svm_settings(margin, coefficient, squared, negative_label, reduction)
    fused = use_triton(scores)
    labels = checked_labels(labels, "scores", scores, scores.shape[1], fused)
    background = negative_label == "background"
    if fused:
        early = wants_early_gradient(scores.requires_grad, scores.dtype, reduction)
        formula = float(margin), float(coefficient), bool(squared), background, reduction
        return _FusedHinge.apply(scores, labels, formula, early)

    x = scores.to(working_dtype(scores))
    is_target = torch.arange(x.shape[1], device=x.device) == labels[:, None]
    violation = (margin - torch.where(is_target, x, -x)).relu()
    if not background:
        violation = violation.where(labels[:, None] >= 0, 0)
    losses = coefficient * (violation.square() if squared else violation).sum(1)
    if background and reduction == "mean":
        return losses.sum() / max(losses.shape[0], 1)
    return reduce_rows(losses, labels, reduction)


def check_svm_settings(
    margin: float, coefficient: float, squared: bool, negative_label: str, reduction: str
) -> None:
    check_number("margin", margin, at_least=0)
    check_number("coefficient", coefficient, at_least=0)
    check_flag("squared", squared)
    check_choice("negative_label", negative_label, ("ignore", "background"))
    check_choice("reduction", reduction, REDUCTIONS)


def _empty_loss(scores: Tensor, *rest: Any) -> Tensor:
    return scores.new_empty(scores.shape[:1] if rest[-2] == "none" else (), dtype=torch.float32)


@launcher("svm_forward", _empty_loss)
def _forward(
    scores: Tensor,
    labels: Tensor,
    margin: float,
    coefficient: float,
    squared: bool,
    background: bool,
    reduction: str,
    recorded: bool,
) -> Tensor:
    return kernels.svm.loss(
        scores, labels, (margin, coefficient, squared, background, reduction), None, recorded
    )


@launcher("svm_backward", lambda scores, *_: scores.new_empty(scores.shape))
def _backward(
    scores: Tensor,
    labels: Tensor,
    grad_output: Tensor,
    margin: float,
    coefficient: float,
    squared: bool,
    background: bool,
    reduction: str,
) -> Tensor:
    gradient, formula = scores.new_empty(scores.shape), (margin, coefficient, squared, background, reduction)
    kernels.svm.backward(scores, labels, formula, grad_output, gradient)
    return gradient


class _FusedHinge(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, labels: Tensor, formula: tuple[float, float, bool, bool, str], early: bool
    ) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(scores, labels)
        ctx.gradient = gradient = scores.new_empty(scores.shape) if early else None
        if early:
            return kernels.svm.loss(scores, labels, formula, gradient, is_recorded(scores))
        return _forward(scores, labels, *formula, is_recorded(scores))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        gradient = take_early_gradient(ctx, grad_output)
        if gradient is None:
            scores, labels = ctx.saved_tensors
            gradient = _backward(scores, labels, grad_output, *ctx.formula)
        return gradient, None, None, None
