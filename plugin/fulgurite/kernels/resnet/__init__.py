"""Kernels of the fused IResNet: its BatchNorm, PReLU and residual additions, and its first convolution."""

from typing import TYPE_CHECKING

from ..lazy import import_on_use

if TYPE_CHECKING:
    from . import batch_norm, batch_norm_backward, stem

__all__ = ["batch_norm", "batch_norm_backward", "stem"]
__getattr__ = import_on_use(__name__, __all__)
