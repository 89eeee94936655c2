"""What ``Embedder`` and ``Detector`` both take: a checkpoint with overrides, a device, and images."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fulgurite.data.images.decode import UnreadableImageError

from ..config.keys import is_within, key_of
from ..config.overrides import parse, quote
from ..config.planning import Plan
from ..data.images.convert import AnyImage
from ..errors import UserError


def job_of(checkpoint: str | os.PathLike[str], overrides: Sequence[str]) -> list[str]:
    return parse([f"checkpoint={quote(os.fspath(checkpoint))}", *overrides])


def typed_keys(plan: Plan, *sections: str) -> list[str]:
    """The keys of the overrides that are among these, or below one."""
    return [key for key in map(key_of, plan.overrides) if is_within(key, sections)]


def device_or_default(device: str | torch.device | None) -> torch.device:
    return torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")


def is_one(images: object) -> bool:
    """Whether it is one image, rather than many."""
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":  # of paths, or of images
        return False
    if isinstance(images, np.ndarray | torch.Tensor):
        return images.ndim != 4
    return isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable)


def each_image(images: Any) -> Iterator[AnyImage]:
    """The one image or the many. An open file comes as its bytes."""
    for image in [images] if is_one(images) else images:
        yield image.read() if isinstance(image, io.IOBase) else image


@contextmanager
def naming_unreadable(verb: str, image: AnyImage, index: int) -> Iterator[None]:
    """Say which of the images an ``UnreadableImageError`` is about."""
    try:
        yield
    except UnreadableImageError as error:
        name = image if isinstance(image, str | os.PathLike) else f"the image at index {index}"
        raise UserError(f"Cannot {verb} {name}: {error}.") from None
