"""The losses as modules."""

from .cscm import CSCMLoss, CSCMWeighting
from .margin import CombinedMargin, MarginSoftmaxLoss
from .smooth_l1 import SmoothL1Loss
from .svm import SVMLoss

__all__ = ["CSCMLoss", "CSCMWeighting", "CombinedMargin", "MarginSoftmaxLoss", "SVMLoss", "SmoothL1Loss"]
