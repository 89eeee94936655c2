"""A RecordIO file as a torch ``Dataset``."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset

from .cache import load_index
from .errors import RecordIOError
from .paths import find_idx, find_training_rec
from .reader import RecordReader


class RecordIODataset(Dataset[tuple[Any, int]]):
    """The images and labels of an MXNet ``.rec`` file, in place of arcface_torch's ``MXFaceDataset``.

    An item is ``(image, label)``: RGB as a uint8 tensor ``[3, H, W]``, and the label in its record.
    InsightFace's layout and im2rec's are both read, with or without an ``.idx``. DataLoader workers
    share the index, whether they are forked or spawned.

    Args:
        path: A ``.rec``, or its folder. Of several in a folder, ``train.rec`` is read.
        transform: Called with each image tensor. What it returns takes the image's place.

    Attributes:
        num_classes: The highest label plus one: the number of classes that a head needs.

    Raises:
        OSError: The file is missing or cannot be read.
        ValueError: The file is truncated, or its ``.idx`` does not fit. Indexing raises it for a damaged
            record, and names the record.
    """

    def __init__(
        self, path: str | os.PathLike[str], transform: Callable[[Tensor], Any] | None = None
    ) -> None:
        path = Path(path).expanduser().absolute()
        self.path = find_training_rec(path) if path.is_dir() else path
        self.transform = transform
        self._records = RecordReader(self.path, load_index(self.path, find_idx(self.path)))
        self.num_classes = int(self._records.class_labels.max(initial=-1)) + 1

    @property
    def targets(self) -> Tensor:
        """Every image's label, int64 ``[N]``, with no image read. It is built anew on each use."""
        return torch.from_numpy(self._records.class_labels[self._records.labels])

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        index = range(len(self))[index]
        try:
            with Image.open(io.BytesIO(self._records.encoded(index))) as file:
                ImageOps.exif_transpose(file, in_place=True)
                image = torch.from_numpy(np.array(file.convert("RGB"))).permute(2, 0, 1)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "it holds no image" if isinstance(error, UnidentifiedImageError) else error
            raise RecordIOError(
                f"{self.path}, record {self._records.keys[index]} (item {index}) cannot be read: {reason}.\n"
                "Restore the file, or leave the item out with torch.utils.data.Subset."
            ) from error
        return self.transform(image) if self.transform else image, self._records.label(index)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """A DataLoader's batch, whose records the disk fetches side by side."""
        self._records.prefetch(indices)
        return [self[index] for index in indices]
