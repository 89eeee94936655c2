"""Triton kernels and their launchers: no checks, no autograd.

A module is imported when it is first used as an attribute of its package, so the plain path needs no Triton.
"""

from typing import TYPE_CHECKING

from .lazy import import_on_use

if TYPE_CHECKING:
    from . import combined_margin, cscm, rescale, smooth_l1, svm

__all__ = ["combined_margin", "cscm", "rescale", "smooth_l1", "svm"]
__getattr__ = import_on_use(__name__, __all__)
