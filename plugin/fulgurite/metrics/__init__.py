"""Evaluation protocols as torchmetrics."""

from .coco_average_precision import COCOAveragePrecision
from .corloc import CorLoc
from .retrieval import RetrievalMetrics
from .tar_at_far import TARAtFAR
from .tpir_at_fpir import TPIRAtFPIR
from .verification_accuracy import VerificationAccuracy
from .voc_average_precision import VOCAveragePrecision

__all__ = [
    "COCOAveragePrecision",
    "CorLoc",
    "RetrievalMetrics",
    "TARAtFAR",
    "TPIRAtFPIR",
    "VOCAveragePrecision",
    "VerificationAccuracy",
]
