"""Kernels of the margin softmax, whose formulas and names are in ``ops/margin_softmax/__init__.py``."""

from typing import TYPE_CHECKING

from ..lazy import import_on_use

if TYPE_CHECKING:
    from . import embedding_grad, negatives, normalize, product_sgd, sgd, target

__all__ = ["embedding_grad", "negatives", "normalize", "product_sgd", "sgd", "target"]
__getattr__ = import_on_use(__name__, __all__)
