"""A user's map-style torch ``Dataset`` of ``(image, label)``, as one more source of labelled images."""

import io
import numbers
from collections.abc import Mapping, Sized
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from torchvision.datasets import DatasetFolder

from fulgurite.data.images.decode import UnreadableImageError

from ...errors import UserError
from ...settings import Fit
from ..images.convert import encode_image
from ..images.resized import decode_image
from ..sources.files import ImageFiles
from .parallel import map_images

Label = int | str
_TRIED_ITEMS = 16


class DatasetImages(ImageFiles):
    """Items named like ``dataset[17]``. Classes keep the order of the dataset's labels.

    Args:
        key: The dataset's section of the settings.
        indices: Of the items that are used, int64 ``[N]``.
        targets: Their labels, whole numbers or text, ``[N]``.
        classes: A name for each number, if there are any.
    """

    names_are_indices = True

    def __init__(
        self, dataset: Any, key: str, indices: np.ndarray, targets: np.ndarray, classes: list[str] | None
    ) -> None:
        self.dataset, self.key, self.folder = dataset, key, Path(key)
        self._indices, self._targets, self._classes = indices, targets, classes
        present, self.labels = np.unique(targets, return_inverse=True)
        self.class_names = [classes[label] if classes else str(label) for label in present.tolist()]

    def name(self, index: int) -> str:
        return f"{self.folder}[{self._indices[index]}]"

    path = name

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
        return DatasetImages(self.dataset, self.key, self._indices[mask], self._targets[mask], self._classes)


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


def index_dataset(dataset: Any, key: str, workers: int) -> DatasetImages:
    """List the labels from ``dataset.targets`` or ``.labels``, or else by reading every item."""
    if isinstance(dataset, IterableDataset) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise UserError(
            f"{key}._target_ gives a {type(dataset).__name__}, which is no map-style Dataset.\n"
            "Shuffling, holding out and resuming need __len__, and a __getitem__ that gives (image, label)."
        )
    if not len(dataset):
        raise UserError(f"The {type(dataset).__name__} of {key} is empty. Check its arguments.")
    tried = _try_items(dataset, key)
    is_relabelled = getattr(dataset, "target_transform", None) is not None
    targets = None if is_relabelled else _listed_targets(dataset, tried)
    if targets is None:
        found = map_images(partial(_read_label, dataset), range(len(dataset)), workers, "Reading labels")
        # An unreadable item gets any class, so that decoding names and counts it like a broken file.
        some_label = next(iter(tried.values()))
        targets = np.array([some_label if isinstance(each, Exception) else each for each in found])
    classes = None if is_relabelled else _class_names(dataset, targets)
    return DatasetImages(dataset, key, np.arange(len(dataset)), targets, classes)


def _try_items(dataset: Any, key: str) -> dict[int, Label]:
    """Give the labels of a few items, by index. Refuse a mistake that most of them share."""
    labels, errors = {}, {}
    for index in np.unique(np.linspace(0, len(dataset) - 1, _TRIED_ITEMS).astype(int)).tolist():
        try:
            (image, label), (again, _) = read_item(dataset, index), read_item(dataset, index)
            if encode_image(image) != encode_image(again):
                raise UserError(
                    f"{key}[{index}] gives another image each time, so no run could be repeated or resumed.\n"
                    "Leave out its random transforms, and choose the augmentation with augment=."
                )
            labels[index] = label
        except UnreadableImageError as error:
            errors[index] = error
    if len(errors) >= len(labels):
        index, reason = next(iter(errors.items()))
        raise UserError(
            f"{key}[{index}] cannot be used: {reason}.\n"
            "Each item must be (image, label), with a PIL image, an array, a tensor, bytes or a path."
        )
    return labels


def _listed_targets(dataset: Any, tried: Mapping[int, Label]) -> np.ndarray | None:
    """The dataset's own list of labels, if it has one that agrees with the items."""
    for name in ("targets", "labels"):
        with suppress(AttributeError, TypeError, ValueError):
            targets = np.asarray(getattr(dataset, name))
            if targets.shape == (len(dataset),) and targets[list(tried)].tolist() == list(tried.values()):
                if targets.dtype.kind in "UO":
                    return np.array(targets.tolist())
                if (targets >= 0).all() and (targets % 1 == 0).all():
                    return targets.astype(np.int64)
    return None


def _read_label(dataset: Any, index: int) -> Label:
    return read_item(dataset, index)[1]


def _class_names(dataset: Any, targets: np.ndarray) -> list[str] | None:
    """``dataset.classes``, if it names each label apart. ImageNet's are tuples of synonyms."""
    classes = getattr(dataset, "classes", None)
    if targets.dtype.kind != "i" or not isinstance(classes, list | tuple | np.ndarray):
        return None
    names = [", ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in classes]
    return names if len(set(names)) == len(names) > targets.max() else None
