"""Evaluation protocols as torchmetrics."""

from .tar_at_far import TARAtFAR
from .verification_accuracy import VerificationAccuracy

__all__ = ["TARAtFAR", "VerificationAccuracy"]
