"""``Augment``: its settings and methods in ``module.py``, and what it draws for each image in the rest."""

from ..ops.augment.mixing import MixedLabels
from .module import Augment

__all__ = ["Augment", "MixedLabels"]
