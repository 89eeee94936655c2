"""Training batches that stay files until they reach the device, so that crops come from the whole photo."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from fulgurite.data import EncodedImages
from fulgurite.data.images import nvjpeg
from fulgurite.data.images.decode import UnreadableImageError
from fulgurite.data.images.jpeg import plain_jpeg
from fulgurite.data.images.screening import ScreenedImage, screen_image

from ..sources.files import ImageFiles
from .image_sets import StreamedImages
from .loaders import ImageLoader

_TRIED_FILES = 16
_MAX_BYTES = 2**19  # the workers decode a larger photo at a fraction of its size, and a small set only once


def gpu_decodes_most(files: ImageFiles) -> bool:
    """Whether the GPU is the quicker at most of a few files from all over the set."""
    if not nvjpeg.is_available():
        return False
    plain = 0
    for index in np.linspace(0, len(files) - 1, _TRIED_FILES).astype(int).tolist():
        with suppress(UnreadableImageError):
            plain += len(file := files.encoded(index)) <= _MAX_BYTES and plain_jpeg(file) is not None
    return 2 * plain > _TRIED_FILES


@dataclass(eq=False)
class EncodedLoader(ImageLoader):
    """An ``ImageLoader`` of streamed training images that gives them as ``EncodedImages``."""

    images: StreamedImages
    _loader: DataLoader | None = field(default=None, init=False)

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        if self._loader is None:
            packer = _Packer(self.images, for_gpu=self.pin and nvjpeg.is_available())
            sampler = _Batches(weakref.proxy(self))
            self._loader = self._data_loader(packer, sampler, pin_memory=self.pin)
        for step, (images, labels, failures) in enumerate(self._loader):
            yield images, self._count(step, labels, failures)


@dataclass(frozen=True)
class _Batches:
    """The loader's batches, held weakly: they lead to the trainer, which could then never be collected."""

    loader: EncodedLoader

    def __iter__(self) -> Iterator[list[int]]:
        yield from self.loader.batches


@dataclass(frozen=True)
class _Packer:
    images: StreamedImages
    for_gpu: bool

    def __getitem__(self, indices: Sequence[int]) -> tuple[EncodedImages, np.ndarray, dict[str, str]]:
        files, read, failures = self.images.files, list[int](), dict[str, str]()

        def screen(index: int) -> ScreenedImage:
            return screen_image(files.encoded(index), files.path(index), for_gpu=self.for_gpu)

        batch = EncodedImages(self.images.readable(screen, indices, read, failures))
        return batch, self.images.labels.numpy()[read], failures
