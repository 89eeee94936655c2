"""The smooth L1 loss, with element weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from .._compat import aten
from .backend import (
    chosen_backend,
    is_recorded,
    launcher,
    refuse_second_derivative,
    use_triton,
    working_dtype,
)
from .checks import FLOAT_DTYPES, check_choice, check_device, check_floats, check_number, check_tensor
from .early_gradient import take_early_gradient, wants_early_gradient
from .reduction import REDUCTIONS

# Up to so many elements the host is the limit, and no backward pass in Python keeps up with torch's own.
_MAX_LEFT_TO_TORCH = 2**22


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, beta: float = 1.0, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """Compute the smooth L1 loss, with an optional weight per element.

    An error d costs d² / (2·beta) below ``beta``, and |d| − beta / 2 from there on.

    Args:
        input: Any shape.
        target: The same shape, apart from dimensions of size 1; it is never broadcast. Its dtype may
            differ from the input's only under autocast. It gets a gradient too.
        beta: Where the square gives way to the line; 0 gives the L1 loss.
        weight: Multiplies each element's loss, and broadcasts to the input. It gets no gradient.
            Where it is 0, loss and gradients are 0, even for an infinite or NaN input or target.
        reduction: ``"mean"`` over all elements (0 if there are none), ``"sum"`` or ``"none"``.

    Returns:
        A float32 scalar, or the input's shape; float64 for float64 inputs.
    """
    alike = _are_alike(input, target)
    if alike and weight is None and _is_left_to_torch(input, beta, reduction):
        return _torchs_own(input, target, beta, reduction)
    if not alike:
        _check_pair(input, target)
        target = target.reshape(input.shape)
    check_smooth_l1_settings(beta, reduction)
    if weight is not None:
        _check_weight(weight, input)
        weight = weight.detach()
    if not use_triton(input, target):
        return _plain(input, target, weight, beta, reduction)

    weight_run = 1
    if weight is not None:
        weight, weight_run = _repeating(weight, input.shape)
    dtype = torch.promote_types(input.dtype, target.dtype) if target.requires_grad else input.dtype
    early = wants_early_gradient(input.requires_grad or target.requires_grad, dtype, reduction)
    settings = (weight_run, float(beta), reduction), dtype, early
    return _FusedSmoothL1.apply(input.contiguous(), target.contiguous(), weight, settings)


def check_smooth_l1_settings(beta: float, reduction: str) -> None:
    check_number("beta", beta, at_least=0)
    check_choice("reduction", reduction, REDUCTIONS)


def _are_alike(input: Tensor, target: Tensor) -> bool:
    """The usual case, which is quicker to recognise than to check."""
    return (
        isinstance(input, Tensor)
        and isinstance(target, Tensor)
        and input.dtype == target.dtype
        and input.dtype in FLOAT_DTYPES
        and input.shape == target.shape
        and input.device == target.device
    )


def _is_left_to_torch(input: Tensor, beta: float, reduction: str) -> bool:
    """Whether the call is small, and torch's own operator gives just what we promise."""
    return (
        not torch.compiler.is_compiling()
        and input.dtype == torch.float32
        and 0 < input.numel() <= _MAX_LEFT_TO_TORCH
        and type(beta) in (float, int)
        and 0 < beta < math.inf
        and reduction in REDUCTIONS
        and not chosen_backend()
    )


def _torchs_own(input: Tensor, target: Tensor, beta: float, reduction: str) -> Tensor:
    """The scalar of torch's smooth L1 keeps a buffer of the input's size alive. The Huber loss's does not."""
    if beta == 1:  # where the two are the same function
        return aten.huber_loss(input, target, aten.REDUCTION_CODES[reduction], beta)
    loss = aten.smooth_l1_loss(input, target, aten.REDUCTION_CODES[reduction], beta)
    return loss if reduction == "none" else loss.clone()


def _check_pair(input: Tensor, target: Tensor) -> None:
    check_floats("input", input)
    check_floats("target", target)
    check_device("input", input, "target", target)
    if input.dtype != target.dtype and not torch.is_autocast_enabled(input.device.type):
        raise TypeError(
            f"input and target must have one dtype outside autocast, got {input.dtype} and {target.dtype}. "
            "Convert both with .float()."
        )
    if input.shape != target.shape and input.squeeze().shape != target.squeeze().shape:
        raise ValueError(
            f"input and target must have one shape, apart from dimensions of size 1; got {list(input.shape)} "
            f"and {list(target.shape)}. They are never broadcast: use expand_as if you mean that."
        )


def _check_weight(weight: Tensor, input: Tensor) -> None:
    check_tensor("weight", weight)
    check_device("weight", weight, "input", input)
    if weight.is_complex():
        raise TypeError(f"weight must be real, got {weight.dtype}.")
    sides = zip(reversed(weight.shape), reversed(input.shape), strict=False)
    if weight.dim() > input.dim() or any(own != 1 and own != wanted for own, wanted in sides):
        raise ValueError(
            f"weight of shape {list(weight.shape)} does not broadcast to the input's {list(input.shape)}. "
            "For one weight a row, pass weight[:, None]."
        )


def _repeating(weight: Tensor, shape: torch.Size) -> tuple[Tensor, int]:
    """Expand the weight only between its own axes. Also give how many elements in a row share a value."""
    weight = weight.reshape((1,) * (len(shape) - weight.dim()) + weight.shape)
    own = [axis for axis, side in enumerate(weight.shape) if side != 1]
    first, stop = (own[0], own[-1] + 1) if own else (0, 0)
    expanded = [side if first <= axis < stop else 1 for axis, side in enumerate(shape)]
    return weight.expand(expanded).contiguous(), math.prod(shape[stop:])


def _plain(input: Tensor, target: Tensor, weight: Tensor | None, beta: float, reduction: str) -> Tensor:
    dtype = working_dtype(input, target)
    input, target = input.to(dtype), target.to(dtype)
    if weight is not None:  # before the loss, since 0 times an infinite loss or a NaN slope is NaN
        input, target = input.where(weight != 0, 0), target.where(weight != 0, 0)
    losses = F.smooth_l1_loss(input, target, reduction="none", beta=beta)
    if weight is not None:
        losses = losses * weight.to(dtype)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / max(losses.numel(), 1)


def _empty_loss(input: Tensor, *rest: Any) -> Tensor:
    return input.new_empty(input.shape if rest[-2] == "none" else (), dtype=torch.float32)


@launcher("smooth_l1_forward", _empty_loss)
def _forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    weight_run: int,
    beta: float,
    reduction: str,
    recorded: bool,
) -> Tensor:
    return kernels.smooth_l1.loss(input, target, weight, (weight_run, beta, reduction), None, recorded)


@launcher("smooth_l1_backward", lambda input, *rest: input.new_empty(input.shape, dtype=rest[-1]))
def _backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad_output: Tensor,
    weight_run: int,
    beta: float,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    gradient = input.new_empty(input.shape, dtype=dtype)
    settings = weight_run, beta, reduction
    kernels.smooth_l1.backward(input, target, weight, settings, grad_output.contiguous(), gradient)
    return gradient


class _FusedSmoothL1(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        settings: tuple[tuple[int, float, str], torch.dtype, bool],
    ) -> Tensor:
        formula, dtype, early = ctx.settings = settings
        ctx.save_for_backward(input, target, weight)
        ctx.gradient = gradient = torch.empty_like(input, dtype=dtype) if early else None
        if early:
            return kernels.smooth_l1.loss(input, target, weight, formula, gradient, is_recorded(input))
        return _forward(input, target, weight, *formula, is_recorded(input))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        gradient = take_early_gradient(ctx, grad_output)
        if gradient is None:
            input, target, weight = ctx.saved_tensors
            (weight_run, beta, reduction), dtype, _ = ctx.settings
            gradient = _backward(input, target, weight, grad_output, weight_run, beta, reduction, dtype)
        needs_input_grad, needs_target_grad, _, _ = ctx.needs_input_grad
        return gradient if needs_input_grad else None, -gradient if needs_target_grad else None, None, None
