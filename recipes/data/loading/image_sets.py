"""Labelled images at one size: decoded once and kept in memory, or decoded for every batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fulgurite.data.images.decode import UnreadableImageError

from ...settings import Fit
from ..sources.files import ImageFiles

_T = TypeVar("_T")


@dataclass(frozen=True)
class CachedImages:
    """Decoded ``pixels``, uint8 ``[N, H, W, 3]``, and their ``labels``, int64 ``[N]``."""

    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor, pin: bool) -> tuple[Tensor, Tensor]:
        """Gather a batch with one copy, straight into pinned memory if ``pin``."""
        pixels = torch.empty(len(indices), *self.pixels.shape[1:], dtype=torch.uint8, pin_memory=pin)
        labels = torch.empty(len(indices), dtype=torch.int64, pin_memory=pin)
        torch.index_select(self.pixels, 0, indices, out=pixels)
        torch.index_select(self.labels, 0, indices, out=labels)
        return pixels, labels

    def pixels_at(self, indices: Sequence[int]) -> Tensor:
        return self.pixels[list(indices)]


@dataclass(frozen=True, eq=False)
class StreamedImages:
    """Files that are decoded a batch at a time, to ``size`` = (H, W).

    The next readable image stands in for an unreadable one, so batches keep their size and ranks their
    step count. Failures travel with the batch: raised in a worker, they would arrive as a traceback.

    Attributes:
        labels: What to give with each file, int64 ``[N]``.
        max_failures: Unreadable images in one batch beyond which the run is lost, and reading ends.
    """

    files: ImageFiles
    size: tuple[int, int]
    fit: Fit
    labels: Tensor
    max_failures: int

    def __len__(self) -> int:
        return len(self.files)

    def fill(self, pixels: np.ndarray, indices: Sequence[int]) -> tuple[np.ndarray, dict[str, str]]:
        """Decode into the first rows of ``pixels``, and give their labels and the failures."""
        read, failures = list[int](), dict[str, str]()
        decode = partial(self.files.read, size=self.size, fit=self.fit)
        for row, image in enumerate(self.readable(decode, indices, read, failures)):
            pixels[row] = image
        return self.labels.numpy()[read], failures

    def readable(
        self, load: Callable[[int], _T], indices: Sequence[int], read: list[int], failures: dict[str, str]
    ) -> Iterator[_T]:
        """``load`` each image or its stand-in, noting which were ``read``, and the ``failures``."""
        self.files.prefetch(indices)
        for index in indices:
            while len(failures) <= self.max_failures and len(failures) < len(self):
                try:
                    image = load(index)
                except UnreadableImageError as error:
                    failures[self.files.path(index)] = str(error)
                    index = (index + 1) % len(self)
                else:
                    read.append(index)
                    yield image
                    break

    def pixels_at(self, indices: Sequence[int]) -> Tensor:
        pixels = np.empty((len(indices), *self.size, 3), np.uint8)
        labels, _ = self.fill(pixels, indices)
        return torch.from_numpy(pixels[: len(labels)])


ImageSet = CachedImages | StreamedImages
