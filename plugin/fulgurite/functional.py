"""The ops as functions. Tensors on a GPU since Ampere take fused Triton kernels, and others plain torch."""

from .ops.augment.images import augment
from .ops.augment_params import AugmentParams
from .ops.combined_margin import combined_margin
from .ops.cscm import cscm_weights
from .ops.margin_softmax.loss import margin_softmax_loss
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
