"""Fused Triton ops for PyTorch Lightning.

Names load on first use, so that the command's help and Hydra's search for configs do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import data, functional, models
    from .augmentation import Augment, MixedLabels
    from .callbacks import CUDAGraphs, GPUAugmentation, MarginWarmup
    from .losses import (
        AdaFaceLoss,
        CombinedMargin,
        CSCMLoss,
        CSCMWeighting,
        ElasticFaceLoss,
        MagFaceLoss,
        MarginSoftmaxLoss,
        SmoothL1Loss,
        SVMLoss,
    )
    from .metrics import (
        COCOAveragePrecision,
        CorLoc,
        RetrievalMetrics,
        TARAtFAR,
        TPIRAtFPIR,
        VerificationAccuracy,
        VOCAveragePrecision,
    )
    from .ops.augment_params import AugmentParams
    from .optim import CenterAdamW, CenterSGD

__all__ = [
    "AdaFaceLoss",
    "Augment",
    "AugmentParams",
    "COCOAveragePrecision",
    "CSCMLoss",
    "CSCMWeighting",
    "CUDAGraphs",
    "CenterAdamW",
    "CenterSGD",
    "CombinedMargin",
    "CorLoc",
    "ElasticFaceLoss",
    "GPUAugmentation",
    "MagFaceLoss",
    "MarginSoftmaxLoss",
    "MarginWarmup",
    "MixedLabels",
    "RetrievalMetrics",
    "SVMLoss",
    "SmoothL1Loss",
    "TARAtFAR",
    "TPIRAtFPIR",
    "VOCAveragePrecision",
    "VerificationAccuracy",
    "data",
    "functional",
    "models",
]

# Where a public name is looked for, the quickest to import first.
_HOMES = ("functional", "augmentation", "losses", "optim", "metrics", "callbacks")


def _load(name: str) -> object:
    if name in ("data", "functional", "models"):
        return import_module(f".{name}", __name__)
    for home in _HOMES if name in __all__ else ():
        if value := getattr(import_module(f".{home}", __name__), name, None):
            globals()[name] = value
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
