"""A user's map-style torch ``Dataset`` of ``(image, label)``, as one more source of labelled images."""

import io
import numbers
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.datasets import DatasetFolder

from ...settings import Fit
from ..images.convert import encode_image
from ..images.decode import UnreadableImageError, decode_image
from .files import ImageFiles

Label = int | str


class DatasetImages(ImageFiles):
    """Items named like ``dataset[17]``. Classes keep the order of the dataset's labels.

    Args:
        dataset: Has ``__getitem__``.
        key: Its section of the settings.
        indices: Of the items that are used, int64 ``[N]``.
        targets: Their labels, whole numbers or text, ``[N]``.
        classes: A name for each number, if there are any.
    """

    names_are_indices = True

    def __init__(
        self, dataset: Any, key: str, indices: np.ndarray, targets: np.ndarray, classes: list[str] | None
    ) -> None:
        self.dataset, self.folder = dataset, Path(key)
        self._indices, self._targets, self._classes = indices, targets, classes
        present, self.labels = np.unique(targets, return_inverse=True)
        self.class_names = [classes[label] if classes else str(label) for label in present.tolist()]

    def name(self, index: int) -> str:
        return f"{self.folder}[{self._indices[index]}]"

    def path(self, index: int) -> str:
        return self.name(index)

    def encoded(self, index: int) -> bytes:
        """An ``ImageFolder``'s item is known by its file, so that its copies in any folder are found."""
        if isinstance(self.dataset, DatasetFolder) and len(self.dataset.samples) == len(self.dataset):
            return encode_image(self.dataset.samples[self._indices[index]][0])
        return self._encode_item(index)

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        return decode_image(io.BytesIO(self._encode_item(index)), size, fit)

    def _encode_item(self, index: int) -> bytes:
        image, label = read_item(self.dataset, self._indices.item(index))
        if label != (expected := self._targets.item(index)):
            raise UnreadableImageError(f"its label is {label!r}, but was listed as {expected!r}")
        return encode_image(image)

    def select(self, mask: np.ndarray) -> "DatasetImages":
        key = str(self.folder)
        return DatasetImages(self.dataset, key, self._indices[mask], self._targets[mask], self._classes)


def read_item(dataset: Any, index: int) -> tuple[Any, Label]:
    """The image and label at ``index``. Whatever goes wrong becomes an ``UnreadableImageError``."""
    try:
        item = dataset[index]
    except MemoryError:  # no fault of this image
        raise
    except Exception as error:
        raise UnreadableImageError(f"it raises {type(error).__name__}: {error}".rstrip(".")) from error
    if not isinstance(item, tuple | list) or len(item) != 2:
        length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise UnreadableImageError(f"it is a {type(item).__name__}{length}, not (image, label)")
    label = item[1].tolist() if isinstance(item[1], torch.Tensor | np.ndarray | np.generic) else item[1]
    if isinstance(label, numbers.Real) and float(label).is_integer() and float(label) >= 0:
        return item[0], int(float(label))
    if not isinstance(label, str):
        raise UnreadableImageError(
            f"its label is {label!r:.40}, which is neither a whole number from 0 nor a class's name"
        )
    return item[0], label
