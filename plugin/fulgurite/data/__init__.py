"""Data for your own training loop: photos that are decoded on the GPU, RecordIO files and face alignment."""

from .alignment import align_faces
from .images.collate import collate_files
from .images.dataset import ImageFileDataset
from .images.encoded import EncodedImages
from .recordio.dataset import RecordIODataset

__all__ = ["EncodedImages", "ImageFileDataset", "RecordIODataset", "align_faces", "collate_files"]
