"""Lightning callbacks."""

from .gpu_augmentation import GPUAugmentation

__all__ = ["GPUAugmentation"]
