"""The combined angular margin of SphereFace, ArcFace and CosFace."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from .backend import launcher, refuse_second_derivative, use_triton, working_dtype
from .checks import check_choice, check_floats, check_number, check_shape, checked_labels

_EPS = 1e-4  # keeps acos and the slope finite


class Margin(NamedTuple):
    m1: Any  # each a number, or a tensor with one for each row
    m2: Any
    m3: Any
    unit_slope: bool
    easy: bool = False  # only a target within 90° gets the margin

    @property
    def is_per_row(self) -> bool:
        """Whether rows may differ in their margin, which the kernels do not provide for."""
        return self.easy or isinstance(self.m2, Tensor) or isinstance(self.m3, Tensor)


def combined_margin(
    cosine: Tensor,
    labels: Tensor,
    *,
    m1: float = 1.0,
    m2: float | Tensor = 0.0,
    m3: float | Tensor = 0.0,
    slope: str = "clamped",
) -> Tensor:
    """Apply the SphereFace, ArcFace and CosFace margins to a matrix of cosines.

    Each row's target cosine, cos θ, becomes cos(m1·θ + m2) − m3.

    Args:
        cosine: ``[B, C]``.
        labels: Target class of each row, ``[B]``; a negative one leaves its row as it is.
        m1: Multiplies the angle (SphereFace).
        m2: Adds to the angle, in radians (ArcFace). The new angle is kept within 0 and π.
        m3: Subtracts from the cosine (CosFace). It and m2 may be ``[B]``, and then get a gradient.
        slope: The target's derivative. ``"clamped"`` is the true one kept within 0 and 2;
            ``"unit"`` is 1, as in arcface_torch.

    Returns:
        ``[B, C]`` in the dtype of ``cosine``.
    """
    check_floats("cosine", cosine, ("B", "C"))
    margin = checked_margin(m1, m2, m3, slope, cosine)
    fused = use_triton(cosine) and not margin.is_per_row
    labels = checked_labels(labels, "cosine", cosine, cosine.shape[1], fused)
    if fused:
        return _FusedMargin.apply(cosine, labels, *margin[:4])
    is_target = torch.arange(cosine.shape[1], device=cosine.device) == labels[:, None]
    target = cosine.where(is_target, 0).sum(1).to(working_dtype(cosine))
    return torch.where(is_target, with_margin(target, margin)[:, None].to(cosine.dtype), cosine)


def checked_margin(
    m1: float, m2: float | Tensor, m3: float | Tensor, slope: str, rows: Tensor | None = None
) -> Margin:
    """Given the ``rows`` that the margin is for, m2 and m3 may have a number for each."""
    check_number("m1", m1, above=0)
    m2, m3 = _checked_offset("m2", m2, rows), _checked_offset("m3", m3, rows)
    check_choice("slope", slope, ("clamped", "unit"))
    if not torch.compiler.is_compiling() and not isinstance(m2, Tensor) and m1 * math.pi / 2 + m2 >= 3:
        warnings.warn(
            f"m1={m1} and m2={m2} push an untrained angle of π/2 to π, where the margin is flat and nothing "
            "learns. Keep m1·π/2 + m2 below 3: SphereFace is m1=1.35 in this form, and m2 is in radians.",
            stacklevel=3,
        )
    return Margin(float(m1), m2, m3, slope == "unit")


def _checked_offset(name: str, value: Any, rows: Tensor | None) -> float | Tensor:
    if rows is None or not isinstance(value, Tensor) or not value.dim():
        check_number(name, value)
        return float(value)
    check_floats(name, value)
    check_shape(name, value, rows.shape[:1], "a batch", rows)
    return value.to(working_dtype(rows))


def with_margin(target: Tensor, margin: Margin) -> Tensor:
    """Apply the margin to every element, with its own slope in place of autograd's."""
    cosine = target.detach().clamp(_EPS - 1, 1 - _EPS)
    angle = (margin.m1 * cosine.acos() + margin.m2).clamp(0, math.pi - _EPS)
    zero = (target - target.detach()).nan_to_num(0)  # carries the gradient, and only that
    if not margin.unit_slope:
        zero = zero * (margin.m1 * angle.sin() / ((1 - cosine) * (1 + cosine)).sqrt()).clamp(0, 2)
    result = angle.cos() - margin.m3 + zero
    return result.where(target > 0, target) if margin.easy else result


@launcher("combined_margin", lambda cosine, *_: cosine.new_empty(cosine.shape))
def _launch(
    cosine: Tensor,
    labels: Tensor,
    grad_output: Tensor | None,
    m1: float,
    m2: float,
    m3: float,
    unit_slope: bool,
) -> Tensor:
    return kernels.combined_margin.combined_margin(cosine, labels, grad_output, m1, m2, m3, unit_slope)


class _FusedMargin(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cosine: Tensor, labels: Tensor, m1: float, m2: float, m3: float, unit_slope: bool
    ) -> Tensor:
        ctx.save_for_backward(cosine, labels)
        ctx.margin = m1, m2, m3, unit_slope
        return _launch(cosine, labels, None, m1, m2, m3, unit_slope)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        cosine, labels = ctx.saved_tensors
        return _launch(cosine, labels, grad_output, *ctx.margin), None, None, None, None, None
