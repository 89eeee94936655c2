"""Triton kernels and their launchers: no checks, no autograd.

A module is imported when it is first used as ``kernels.NAME``, so the plain path needs no Triton.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import (
        augment,
        batch_norm,
        batch_norm_backward,
        blur,
        center_update,
        cscm,
        margin,
        rescale,
        rival_classes,
        rival_pulls,
        smooth_l1,
        stem,
        svm,
        target_class,
        unit_rows,
    )

__all__ = [
    "augment",
    "batch_norm",
    "batch_norm_backward",
    "blur",
    "center_update",
    "cscm",
    "margin",
    "rescale",
    "rival_classes",
    "rival_pulls",
    "smooth_l1",
    "stem",
    "svm",
    "target_class",
    "unit_rows",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)
