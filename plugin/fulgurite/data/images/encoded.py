"""A batch of image files in one buffer, which is decoded on the device that uses it."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from . import ahead, nvjpeg
from .chunks import pack
from .decode import UnreadableImageError
from .files import ImageFile, screen_file
from .screening import ScreenedImage, name_once


class EncodedImages:
    """A batch of image files of any sizes, in one buffer. ``collate_files`` or ``EncodedImages.of`` makes it.

    ``Augment`` and ``GPUAugmentation`` take it in place of a tensor. Plain JPEGs stay encoded until they are
    decoded on the GPU. Other files, and all files where there is no GPU, are decoded as the batch is made.
    """

    def __init__(self, images: Iterable[ScreenedImage], skipped: Mapping[str, str] | None = None) -> None:
        # A generator of images keeps memory bounded, and may fill `skipped` as it goes.
        self._packed = pack(images)
        self._skipped = dict(skipped or {})
        self._device: torch.device | None = None
        self._jobs: deque[ahead.Job] | None = None
        self._report()

    @classmethod
    def of(cls, files: Iterable[ImageFile]) -> Self:
        """Make a batch from whole files, each as ``bytes`` or a 1-D uint8 tensor.

        Raises:
            ValueError: A file is unreadable. The message has its index and the reason.
        """

        def screened() -> Iterator[ScreenedImage]:
            for index, file in enumerate(files):
                try:
                    yield screen_file(file, f"image {index} of a batch")
                except UnreadableImageError as error:
                    raise ValueError(f"Image {index} cannot be read: {error}.") from None

        return cls(screened())

    def __len__(self) -> int:
        return len(self._packed.table)

    def __repr__(self) -> str:
        return f"EncodedImages({len(self)} images, {len(self._packed.buffer):,} bytes)"

    @property
    def sizes(self) -> np.ndarray:
        """Each upright image's height and width, int64 ``[N, 2]``. They are known without decoding."""
        return np.stack([self._packed.table["height"], self._packed.table["width"]], axis=1)

    @property
    def device(self) -> torch.device:
        """Where the images will be: unless moved, the current CUDA device if there is one, else the CPU."""
        if self._device is not None:
            return self._device
        if get_worker_info() is None and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Give the batch for ``device``. On a GPU its decoding starts, and this never waits for it."""
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        moved = self
        if device != self._device:
            moved = copy.copy(self)
            moved._device = device
        if moved._jobs is None and (pool := ahead.pool_for(device)):
            moved._jobs = pool.add(self._packed.split())
        return moved

    def pin_memory(self) -> Self:
        """Start to pin and decode, in the background. A ``DataLoader`` with ``pin_memory=True`` calls it."""
        return self.to(self.device)

    def chunks(self) -> Iterator[list[Tensor]]:
        """Give the images in order, in lists of at most 256 MiB, or of one larger image.

        Each is upright RGB, uint8 ``[3, H, W]`` with the channels last in memory, on ``device`` and ready for
        its current stream. The batch keeps no decoded pixels on a GPU, so a second call decodes again.
        """
        device = self.device
        if pool := ahead.pool_for(device):
            jobs, self._jobs = self._jobs or pool.add(self._packed.split()), None
            while jobs:
                yield pool.take(jobs)
        else:
            for chunk in self._packed.split():
                yield chunk.images(chunk.decode_on_cpu().to(device))

    def decode(self) -> list[Tensor]:
        """Give all the images of ``chunks`` in one list."""
        return [image for chunk in self.chunks() for image in chunk]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_jobs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._report()

    def _report(self) -> None:
        """Only the process that trains can say a thing once, since workers are many and start anew."""
        if get_worker_info() is None:
            name_once(self._skipped)
            nvjpeg.warn_if_missing()
