"""Fused Triton ops for PyTorch Lightning."""

from .metrics import TARAtFAR, VerificationAccuracy

__all__ = ["TARAtFAR", "VerificationAccuracy"]
