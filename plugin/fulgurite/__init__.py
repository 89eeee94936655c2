"""Fused Triton ops for PyTorch Lightning."""

from . import functional
from .augmentation import Augment
from .callbacks import GPUAugmentation
from .losses.margin import CombinedMargin, MarginSoftmaxLoss
from .metrics import TARAtFAR, VerificationAccuracy
from .ops.augment_params import AugmentParams

__all__ = [
    "Augment",
    "AugmentParams",
    "CombinedMargin",
    "GPUAugmentation",
    "MarginSoftmaxLoss",
    "TARAtFAR",
    "VerificationAccuracy",
    "functional",
]
