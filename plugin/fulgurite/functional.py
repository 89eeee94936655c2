"""The ops as functions. Tensors on a GPU since Ampere take fused Triton kernels, and others plain torch."""

from .ops.augment import augment
from .ops.augment_params import AugmentParams
from .ops.cscm import cscm_weights
from .ops.margin import combined_margin
from .ops.margin_softmax import margin_softmax_loss
from .ops.smooth_l1 import smooth_l1_loss
from .ops.svm import svm_loss

__all__ = [
    "AugmentParams",
    "augment",
    "combined_margin",
    "cscm_weights",
    "margin_softmax_loss",
    "smooth_l1_loss",
    "svm_loss",
]
