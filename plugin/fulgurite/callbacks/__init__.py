"""Lightning callbacks."""

from .cuda_graphs import CUDAGraphs
from .gpu_augmentation import GPUAugmentation
from .margin_warmup import MarginWarmup

__all__ = ["CUDAGraphs", "GPUAugmentation", "MarginWarmup"]
