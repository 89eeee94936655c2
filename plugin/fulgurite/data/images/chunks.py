"""Pack a batch's files into one buffer, and cut it into chunks that are decoded at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..._compat.torch import join_in_shared_memory
from .decode import UnreadableImageError
from .screening import ScreenedImage, decode_pixels, name_once

CHUNK_BYTES = 256 * 2**20  # of decoded pixels; a larger image is a chunk by itself
MAX_PIXEL_BYTES = 512 * 2**20  # in one buffer; further images stay files, and are decoded again when used

FOR_GPU, FOR_CPU, PIXELS = range(3)  # how an image lies in the buffer
_ROW = np.dtype([(name, np.int64) for name in ("kind", "length", "height", "width", "orientation")])


@dataclass(frozen=True, eq=False)
class Chunk:
    """Images end to end in a uint8 ``buffer``, each with a row of ``table``. Its sizes are upright."""

    buffer: Tensor
    table: np.ndarray
    names: Sequence[str]

    @property
    def starts(self) -> np.ndarray:
        """Where each image starts in ``buffer``, and where the last one ends."""
        return np.append(0, self.table["length"].cumsum())

    @property
    def decoded_starts(self) -> np.ndarray:
        """The same once all are decoded."""
        return np.append(0, (3 * self.table["height"] * self.table["width"]).cumsum())

    def split(self) -> Iterator["Chunk"]:
        """Give parts of at most ``CHUNK_BYTES`` of pixels."""
        starts, decoded, first = self.starts, self.decoded_starts, 0
        while first < len(self.table):
            last = max(first + 1, int(decoded.searchsorted(decoded[first] + CHUNK_BYTES, "right")) - 1)
            yield Chunk(
                self.buffer[starts[first] : starts[last]], self.table[first:last], self.names[first:last]
            )
            first = last

    def decode_on_cpu(self) -> Tensor:
        """Give every image's pixels, end to end."""
        if (self.table["kind"] == PIXELS).all():
            return self.buffer
        return torch.from_numpy(np.concatenate([self.pixels(index) for index in range(len(self.table))]))

    def pixels(self, index: int) -> np.ndarray:
        """One image's, flat, from Pillow. It is too late to drop an unreadable one, so that is black."""
        row, start = self.table[index], self.starts[index]
        stored = self.buffer.numpy()[start : start + row["length"]]
        if row["kind"] == PIXELS:
            return stored
        try:
            pixels = decode_pixels(stored.tobytes(), self.names[index])
            if pixels.shape[:2] != (row["height"], row["width"]):
                raise UnreadableImageError("its headers disagree on its size")
        except UnreadableImageError as error:
            name_once({self.names[index] or "a file": str(error)}, "A black image stands in for")
            return np.zeros(3 * row["height"] * row["width"], np.uint8)
        return pixels.reshape(-1)

    def images(self, decoded: Tensor) -> list[Tensor]:
        """View the pixels as ``[3, H, W]`` each."""
        starts = (self.decoded_starts[:-1] + decoded.storage_offset()).tolist()
        rows = zip(self.table["height"].tolist(), self.table["width"].tolist(), starts, strict=True)
        return [
            decoded.as_strided((3, height, width), (1, 3 * width, 3), start) for height, width, start in rows
        ]


def pack(images: Iterable[ScreenedImage]) -> Chunk:
    """Copy the images into one buffer, which in a loader's worker is shared memory from the start."""
    parts, rows, names, room = [], [], [], MAX_PIXEL_BYTES
    for image in images:
        if image.pixels is not None and image.pixels.size <= room:
            kind, part = PIXELS, image.pixels.reshape(-1)
            room -= part.size
        else:
            kind, part = FOR_GPU if image.pixels is None else FOR_CPU, np.frombuffer(image.file, np.uint8)
        parts.append(part)
        rows.append((kind, part.size, image.height, image.width, image.orientation))
        names.append(image.name)
    if parts and get_worker_info():
        buffer = join_in_shared_memory(parts)
    else:
        buffer = torch.from_numpy(np.concatenate([np.empty(0, np.uint8), *parts]))
    return Chunk(buffer, np.array(rows, _ROW), names)
