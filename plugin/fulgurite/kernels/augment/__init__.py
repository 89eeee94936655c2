"""Kernels of the augmentation."""

from typing import TYPE_CHECKING

from ..lazy import import_on_use

if TYPE_CHECKING:
    from . import adjust, blur, colors, draws, mix, philox, policy, warp_launch

__all__ = ["adjust", "blur", "colors", "draws", "mix", "philox", "policy", "warp_launch"]
__getattr__ = import_on_use(__name__, __all__)
