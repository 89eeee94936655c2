"""The command line, its recipes, the classes that load a model, and the parts of your own recipe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UserError
from .settings import Component, DataSettings, PredictSettings, RecipeSettings, setting
from .spec import Command, RecipeSpec

if TYPE_CHECKING:
    from .classify.classifier import Classifier
    from .config.instantiate import build
    from .config.planning import Plan
    from .data.loading.module import ShardedData
    from .face.gallery.gallery import Gallery
    from .inference.embedder import Embedder
    from .inference.results import results
    from .tracking.report import Report
    from .training.parts import Parts
    from .training.task import Task
    from .wsddn.detector import Detector

__all__ = [
    "Classifier",
    "Command",
    "Component",
    "DataSettings",
    "Detector",
    "Embedder",
    "Gallery",
    "Parts",
    "Plan",
    "PredictSettings",
    "RecipeSettings",
    "RecipeSpec",
    "Report",
    "ShardedData",
    "Task",
    "UserError",
    "build",
    "results",
    "setting",
]
_MODULES = {
    "Classifier": ".classify.classifier",
    "Detector": ".wsddn.detector",
    "Embedder": ".inference.embedder",
    "Gallery": ".face.gallery.gallery",
    "Parts": ".training.parts",
    "Plan": ".config.planning",
    "Report": ".tracking.report",
    "ShardedData": ".data.loading.module",
    "Task": ".training.task",
    "build": ".config.instantiate",
    "results": ".inference.results",
}


def _load(name: str) -> Any:
    """Import torch only for those who ask for a model, so that the command's help comes at once."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load
