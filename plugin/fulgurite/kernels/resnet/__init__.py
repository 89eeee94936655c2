"""Kernels of the fused IResNet: its BatchNorm, PReLU and residual additions, and its convolutions."""

from typing import TYPE_CHECKING

from ..lazy import import_on_use

if TYPE_CHECKING:
    from . import batch_norm, batch_norm_backward, conv, conv_weight_grad, conv_weights, fp8, stem

__all__ = ["batch_norm", "batch_norm_backward", "conv", "conv_weight_grad", "conv_weights", "fp8", "stem"]
__getattr__ = import_on_use(__name__, __all__)
