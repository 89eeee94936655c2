"""Check a user's torch ``Dataset``, and list its labels."""

from collections.abc import Mapping, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ...errors import UserError
from ..images.convert import encode_image
from ..images.decode import UnreadableImageError
from ..sources.torch_dataset import DatasetImages, Label, read_item
from .parallel import map_images

_TRIED_ITEMS = 16


def index_dataset(dataset: Any, key: str, workers: int) -> DatasetImages:
    """List the labels from ``dataset.targets`` or ``.labels``, or else by reading every item.

    Args:
        dataset: What the user's class gave.
        key: Its section of the settings.
        workers: Processes that read the items.
    """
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
