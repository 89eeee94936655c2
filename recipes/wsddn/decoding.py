"""Decode and resize photos: plain JPEGs on a GPU, and all else with Pillow, whose pixels the GPU follows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fulgurite.data import EncodedImages
from fulgurite.data.images import ahead, nvjpeg
from fulgurite.data.images.decode import UnreadableImageError, decode_upright
from fulgurite.data.images.jpeg import plain_jpeg
from fulgurite.data.images.screening import ScreenedImage, screen_image

from ..inference.pixels import resize_as_pillow

Size = tuple[int, int]
Sizes = dict[Path, list[Size]]

_WITH_ENGINE = ((8, 0), (9, 0), (10, 0))  # the compute capabilities of A100, H100 and B200
# Files wait in shared memory. Without a JPEG engine, a few threads do a small batch's Huffman decoding.
_MAX_BYTES, _MAX_BYTES_WITHOUT_ENGINE = 8 * 2**20, 2**19
_MAX_REDUCTION = 64  # CUDA's antialiasing holds its weights in shared memory
_BAND = 1024  # rows of a large photo that are floats at a time


@dataclass(frozen=True)
class Jpegs:
    """Files that ``device`` is to decode, and the sizes that each is wanted at."""

    files: EncodedImages
    sizes: Sequence[Sequence[Size]]
    device: torch.device

    def pin_memory(self) -> Self:
        """Start to decode them. A ``DataLoader`` calls this ahead of their step."""
        return replace(self, files=self.files.to(self.device))

    def resized(self) -> Iterator[Tensor]:
        """Give each at each of its sizes, as uint8 ``[3, H, W]``. Only a chunk of them is held whole."""
        images = (image for chunk in self.files.to(self.device).chunks() for image in chunk)
        for image, sizes in zip(images, self.sizes, strict=True):
            drafted = _drafted(image[None], _draft_scale(image.shape[1:], sizes))
            yield from (resize_as_pillow(drafted, size)[0] for size in sizes)


class Decoder(Dataset):
    """A worker's part. It has no state, so a worker's memory does not grow with the set."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._max_bytes = device, max_jpeg_bytes(device)

    def __getitem__(self, sizes_of: Sizes) -> tuple[list[Path], Tensor, Jpegs | None, dict[str, str]]:
        """Give the files in their new order, and a ``Batch``'s ``pixels``, ``jpegs`` and ``failures``."""
        parts, failures, left = [np.empty(0, np.uint8)], {}, {}
        for path, sizes in sizes_of.items():
            if jpeg := jpeg_for_gpu(path, sizes, self._max_bytes):
                left[path] = jpeg
                continue
            try:
                image = decode_upright(str(path), max(sizes))
            except UnreadableImageError as error:
                image, failures[str(path)] = Image.new("RGB", (1, 1)), str(error)
            parts += [
                np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)).ravel() for size in sizes
            ]
        jpegs = (
            Jpegs(EncodedImages(left.values()), [sizes_of[path] for path in left], self._device)
            if left
            else None
        )
        return (
            sorted(sizes_of, key=left.__contains__),
            torch.from_numpy(np.concatenate(parts)),
            jpegs,
            failures,
        )


def max_jpeg_bytes(device: torch.device) -> int:
    """The largest file that the device is to decode; 0 if it decodes none."""
    if device.type != ahead.DEVICE_TYPE or not nvjpeg.is_available():
        return 0
    return (
        _MAX_BYTES if torch.cuda.get_device_capability(device) in _WITH_ENGINE else _MAX_BYTES_WITHOUT_ENGINE
    )


def jpeg_for_gpu(file: Path | bytes, sizes: Sequence[Size], max_bytes: int) -> ScreenedImage | None:
    """Screen a plain JPEG. None for any other file, which is Pillow's to decode or to refuse."""
    try:
        if not max_bytes or (len(file) if isinstance(file, bytes) else file.stat().st_size) > max_bytes:
            return None
        data, name = (file, "") if isinstance(file, bytes) else (file.read_bytes(), str(file))
        if not plain_jpeg(data):
            return None
        jpeg = screen_image(data, name, for_gpu=True)
    except (OSError, ValueError, UnreadableImageError):
        return None
    own = np.array([jpeg.height, jpeg.width])
    # Pillow counts a draft's blocks from the stored corner, which turning moves.
    is_askew = jpeg.orientation != 1 and (own % _draft_scale(own.tolist(), sizes)).any()
    return None if is_askew or (own > _MAX_REDUCTION * np.array(sizes)).any() else jpeg


def _draft_scale(own: Sequence[int], sizes: Sequence[Size]) -> int:
    """By how much ``decode_upright`` shrinks a JPEG as it decodes it."""
    most = min(side // wanted for side, wanted in zip(own, max(sizes), strict=True))
    return next((scale for scale in (8, 4, 2) if scale <= most), 1)


def _drafted(images: Tensor, scale: int) -> Tensor:
    """Shrink as libjpeg does: to the mean of each block."""
    if scale == 1:
        return images
    return torch.cat(
        [F.avg_pool2d(band.float(), scale, ceil_mode=True) for band in images.split(_BAND, 2)], 2
    )
