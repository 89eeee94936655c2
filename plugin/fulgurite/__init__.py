"""Fused Triton ops for PyTorch Lightning."""

from .callbacks import GPUAugmentation
from .metrics import TARAtFAR, VerificationAccuracy

__all__ = ["GPUAugmentation", "TARAtFAR", "VerificationAccuracy"]
