"""The first bytes of many records at once, and what they say about each."""

import os
from collections.abc import Iterable
from enum import IntEnum
from typing import IO

import numpy as np
from tqdm import tqdm

from .errors import DamagedRecordError
from .frames import FIRST, FRAME, HEADER, LENGTH_BITS, MAGIC, MAX_LABEL, MAX_RECORD_BYTES, WHOLE, unpack

_HEAD = np.dtype(
    {
        "names": ["magic", "word", "count", "label", "id", "id2", "vector"],
        "formats": ["<u4", "<u4", "<u4", "<f4", "<u8", "<u8", "(2,)<f4"],
    }
)
_CHUNK_RECORDS = 4096
_CLOSE_BYTES = 8192  # records this close on average are read in one piece


class Kind(IntEnum):
    UNREAD, IMAGE, NO_IMAGE, BAD_LABEL, DAMAGED = range(5)


def read_ahead(file: IO[bytes], spans: Iterable[tuple[int, int]]) -> None:
    """Have the disk fetch these offsets and lengths side by side, rather than each when it is read."""
    if hasattr(os, "posix_fadvise"):
        for start, length in spans:
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_WILLNEED)


def read_at(file: IO[bytes], start: int, length: int) -> bytes:
    if hasattr(os, "pread"):  # forked workers share the file's position
        return os.pread(file.fileno(), length, start)
    file.seek(start)
    return file.read(length)


class Headers:
    """What is known of the records at ``starts``, which rise. Each must fill the room up to the next.

    Attributes:
        lengths: That room, int32 ``[N]``, or just over ``MAX_RECORD_BYTES`` if it is more.
        kinds: A ``Kind`` each, uint8 ``[N]``.
        labels: Each one's first label, float32 ``[N]``.
        ids: The id in each header, int64 ``[N]``, if ``with_ids``.
        spans: The first two labels of the imageless records that have as many, as ``[M, 2]`` pieces.
    """

    def __init__(self, file: IO[bytes], starts: np.ndarray, size: int, *, with_ids: bool = False) -> None:
        self.file, self.starts = file, starts
        self.lengths = np.diff(starts, append=size).clip(0, MAX_RECORD_BYTES + 1).astype(np.int32)
        self.kinds = np.zeros(len(starts), np.uint8)
        self.labels = np.zeros(len(starts), np.float32)
        self.ids = np.zeros(len(starts) if with_ids else 0, np.int64)
        self.spans = [np.zeros((0, 2), np.float32)]

    def read(self, wanted: np.ndarray | bool = True) -> None:
        """Read the records of the mask ``wanted`` ``[N]`` that are still unread."""
        places = np.flatnonzero(wanted & (self.kinds == Kind.UNREAD))
        with tqdm(total=len(places), desc="Reading labels", unit="record", delay=1, leave=False) as progress:
            for start in range(0, len(places), _CHUNK_RECORDS):
                self._read(places[start : start + _CHUNK_RECORDS])
                progress.update(_CHUNK_RECORDS)

    def bytes_at(self, place: int, most: int = MAX_RECORD_BYTES) -> bytes:
        return read_at(self.file, int(self.starts[place]), min(int(self.lengths[place]), most))

    def _read(self, places: np.ndarray) -> None:
        heads, room = self._heads(self.starts[places]), self.lengths[places]
        flag, length = np.divmod(heads["word"].astype(np.int64), 1 << LENGTH_BITS)
        framed = (heads["magic"] == MAGIC) & (room <= MAX_RECORD_BYTES)
        count, ids, vector = heads["count"].astype(np.int64), heads["id"].copy(), heads["vector"].copy()
        labels = np.where(count > 0, vector[:, 0], heads["label"])
        image_bytes = length - HEADER.size - 4 * count
        padding = room - FRAME.size - length
        sound = framed & (flag == WHOLE) & (image_bytes >= 0) & (padding >= 0) & (padding <= -length % 4)
        for row in np.flatnonzero(framed & (flag == FIRST)):  # in parts, about one record in a million
            try:
                record = unpack(self.bytes_at(places[row]))
            except DamagedRecordError:
                continue
            sound[row], labels[row], ids[row], image_bytes[row] = (
                True,
                record.label,
                record.id,
                len(record.image),
            )
        with np.errstate(invalid="ignore"):
            is_class = (labels >= 0) & (labels <= MAX_LABEL) & (labels == np.floor(labels))
        kinds = np.select(
            [~sound, image_bytes == 0, is_class], [Kind.DAMAGED, Kind.NO_IMAGE, Kind.IMAGE], Kind.BAD_LABEL
        )
        self.kinds[places], self.labels[places] = kinds, labels
        self.spans.append(vector[(kinds == Kind.NO_IMAGE) & (count >= 2)])
        if len(self.ids):
            self.ids[places] = ids

    def _heads(self, starts: np.ndarray) -> np.ndarray:
        """Zeros stand for what lies past the file's end."""
        first, width = int(starts[0]), _HEAD.itemsize
        span = int(starts[-1]) - first + width
        if span <= _CLOSE_BYTES * len(starts):
            data = read_at(self.file, first, span).ljust(span, b"\0")
            windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), width)
            return windows[starts - first].view(_HEAD)[:, 0]
        offsets = starts.tolist()
        read_ahead(self.file, ((start, width) for start in offsets))
        data = b"".join(read_at(self.file, start, width).ljust(width, b"\0") for start in offsets)
        return np.frombuffer(data, _HEAD)
