"""Let a loss write its gradient during the forward pass, while its inputs are at hand.

The backward pass hands that gradient over, after a kernel that touches it only if the incoming
gradient is not 1. A small one is simply multiplied.
"""

from typing import Any

import torch
from torch import Tensor

from .. import kernels

_MAX_MULTIPLIED = 2**20  # so few elements take the GPU less time than our launch takes the host


def wants_early_gradient(needed: bool, dtype: torch.dtype, reduction: str) -> bool:
    """Say whether to make the gradient now. In float16 it would underflow before a loss scale reached it."""
    return (
        needed
        and reduction != "none"
        and dtype != torch.float16
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
    )


def take_early_gradient(ctx: Any, grad_output: Tensor) -> Tensor | None:
    """Give ``ctx.gradient`` times ``grad_output``, once: its receiver owns it and may change it."""
    gradient = ctx.gradient
    if gradient is None:
        return None
    ctx.gradient = None
    if gradient.dtype == torch.float32 and gradient.numel() <= _MAX_MULTIPLIED:
        return gradient.mul_(grad_output)
    kernels.rescale.rescale(gradient, grad_output)
    return gradient
