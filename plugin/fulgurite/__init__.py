"""Fused Triton ops for PyTorch Lightning."""

from . import functional
from .augmentation import Augment
from .callbacks import GPUAugmentation
from .losses.cscm import CSCMLoss, CSCMWeighting
from .losses.margin import CombinedMargin, MarginSoftmaxLoss
from .losses.smooth_l1 import SmoothL1Loss
from .losses.svm import SVMLoss
from .metrics import TARAtFAR, VerificationAccuracy
from .ops.augment_params import AugmentParams

__all__ = [
    "Augment",
    "AugmentParams",
    "CSCMLoss",
    "CSCMWeighting",
    "CombinedMargin",
    "GPUAugmentation",
    "MarginSoftmaxLoss",
    "SVMLoss",
    "SmoothL1Loss",
    "TARAtFAR",
    "VerificationAccuracy",
    "functional",
]
