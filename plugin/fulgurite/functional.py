"""The ops as functions. CUDA tensors take fused Triton kernels, and all others plain torch."""

from .ops.augment import augment
from .ops.augment_params import AugmentParams
from .ops.margin import combined_margin
from .ops.margin_softmax import margin_softmax_loss

__all__ = ["AugmentParams", "augment", "combined_margin", "margin_softmax_loss"]
