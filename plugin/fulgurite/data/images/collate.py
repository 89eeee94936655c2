"""A DataLoader's ``collate_fn`` for items that hold an image file's bytes."""

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .decode import UnreadableImageError
from .encoded import EncodedImages
from .files import FileBytes, is_byte_array, screen_file
from .screening import ScreenedImage, name_once


def collate_files(items: Sequence[Any]) -> Any:
    """Collate items that each hold an image file, as a ``DataLoader``'s ``collate_fn``.

    An item is a tuple, a list or a dict, or only the file. Its first entry of ``bytes``, or else of a 1-D
    uint8 tensor, is the file, and these become one ``EncodedImages``. Numbers, and tensors or arrays of one
    shape, are stacked. All else, such as a detector's target dicts, stays a list, an entry an image.

    An unreadable file is named once in the log, and its item is left out. If that was the batch's only item,
    the batch is None, which Lightning skips in training.

    Raises:
        ValueError: None of several files is readable, or a distributed run's batch would be None.
    """
    first = items[0]
    is_bare = not isinstance(first, Mapping | tuple | list)
    entries = [{0: item} if is_bare else _entries(item) for item in items]
    key = _file_key(entries[0])
    kept: list[Mapping[Any, Any]] = []
    skipped: dict[str, str] = {}

    def screened() -> Iterator[ScreenedImage]:
        for item in entries:
            try:
                yield screen_file(item[key], _text_in(item))
                kept.append(item)
            except UnreadableImageError as error:
                skipped[_name(item, key)] = str(error)

    images = EncodedImages(screened(), skipped)
    if not kept:
        _refuse_unless_skippable(len(items), skipped)
        return None
    is_ragged = "boxes" in entries[0]  # even in a batch whose images happen to have equally many
    batch = {
        name: images if name == key else _collate([item[name] for item in kept], is_ragged)
        for name in entries[0]
    }
    if is_bare or isinstance(first, Mapping):
        return images if is_bare else batch
    return type(first)(*batch.values()) if hasattr(first, "_fields") else list(batch.values())


def _entries(item: Any) -> Mapping[Any, Any]:
    return item if isinstance(item, Mapping) else dict(enumerate(item))


def _file_key(item: Mapping[Any, Any]) -> Any:
    keys = [
        key
        for key, value in item.items()
        if isinstance(value, bytes | bytearray | memoryview | ScreenedImage)
    ]
    if keys := keys or [key for key, value in item.items() if is_byte_array(value)]:
        return keys[0]
    raise TypeError(
        "collate_files needs an image file in each item, as bytes or a 1-D uint8 tensor, but an item holds "
        f"{', '.join(type(value).__name__ for value in item.values())}. Have the dataset give "
        "Path(path).read_bytes() in place of the decoded image."
    )


def _text_in(item: Mapping[Any, Any]) -> str:
    """An item's strings, of which one may be the file's name."""
    return ", ".join(str(value)[-200:] for value in item.values() if isinstance(value, str | os.PathLike))


def _name(item: Mapping[Any, Any], key: Any) -> str:
    if isinstance(file := item[key], FileBytes):
        return file.path
    data = bytes(file.numpy(force=True) if isinstance(file, Tensor) else file)
    return f"{_text_in(item) or 'a file'} ({len(data):,} bytes, CRC-32 {zlib.crc32(data):08x})"


def _collate(values: list[Any], is_ragged: bool) -> Any:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return default_collate(values)
    if all(type(value) in (Tensor, np.ndarray) for value in values):  # stacking would strip a tv_tensor
        if any(isinstance(value, np.ndarray) and value.dtype.kind not in "biuf" for value in values):
            return values
        values = [torch.as_tensor(value) for value in values]
        if len({value.shape for value in values}) == 1 and not (is_ragged and values[0].ndim):
            return default_collate(values)
    return values


def _refuse_unless_skippable(count: int, skipped: Mapping[str, str]) -> None:
    """A rank that skipped a batch would leave the others waiting for it."""
    if count > 1 or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        examples = "".join(f"  {name}: {why}\n" for name, why in list(skipped.items())[:3])
        raise ValueError(
            f"No file of a batch can be read:\n{examples}Replace or remove the unreadable files."
        )
    name_once(skipped)
