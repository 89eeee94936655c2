"""Face data for your own training loop: RecordIO files and five-point alignment."""

from .alignment import align_faces
from .recordio.dataset import RecordIODataset

__all__ = ["RecordIODataset", "align_faces"]
