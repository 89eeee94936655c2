"""The bytes of one record: frames around a payload, which is a header, labels and an encoded image.

A frame starts with the magic number, at a multiple of 4 bytes. So that no payload imitates one, it is
cut wherever it holds the magic at such a place, and the next frame's own magic stands for those bytes.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .errors import DamagedRecordError

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
FRAME = struct.Struct("<II")  # the magic; a flag in the top 3 bits and the length below
HEADER = struct.Struct("<IfQQ")  # the count of labels that follow; the label if none does; two ids
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29
MAX_RECORD_BYTES = 2**28
SMALLEST_RECORD = FRAME.size + HEADER.size
MAX_LABEL = 2**24  # float32 skips whole numbers from here on


class Record(NamedTuple):
    """``label`` is the class, ``label_count`` the length of the label vector, and ``image`` may be empty."""

    label: float
    label_count: int
    id: int
    image: bytes


def pack(key: int, label: float | Sequence[float], image: bytes = b"") -> bytes:
    """A record as it stands in the file."""
    if isinstance(label, Sequence):
        header = HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label)
    else:
        header = HEADER.pack(0, label, key, 0)
    parts = list(_cut_at_magic(header + image))
    flags = [WHOLE] if len(parts) == 1 else [FIRST, *[MIDDLE] * (len(parts) - 2), LAST]
    return b"".join(
        FRAME.pack(MAGIC, flag << LENGTH_BITS | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def _cut_at_magic(payload: bytes) -> Iterator[bytes]:
    start, found = 0, -1
    while (found := payload.find(MAGIC_BYTES, found + 1)) >= 0:
        if found % 4 == 0:
            yield payload[start:found]
            start = found + 4
    yield payload[start:]


def unpack(data: bytes) -> Record:
    """The record that fills ``data``. Its length fields are only compared with that, and size nothing.

    Raises:
        DamagedRecordError: The frames or the header are damaged.
    """
    parts, end = _follow_frames(data)
    if not end:
        raise DamagedRecordError("its frame is damaged")
    if parts is None:
        raise DamagedRecordError("it is cut short")
    if not end <= len(data) <= end + -end % 4:
        raise DamagedRecordError("its length field is wrong")
    payload = MAGIC_BYTES.join(parts)
    count, label, key, _ = HEADER.unpack_from(payload.ljust(HEADER.size))
    if HEADER.size + 4 * count > len(payload):
        raise DamagedRecordError("its header is damaged")
    if count:
        (label,) = struct.unpack_from("<f", payload, HEADER.size)
    return Record(label, count, key, payload[HEADER.size + 4 * count :])


def claimed_end(data: bytes) -> int:
    """Where the record that ``data`` starts with claims to end, before padding; 0 if its frames are wrong."""
    return _follow_frames(data)[1]


def _follow_frames(data: bytes) -> tuple[list[bytes] | None, int]:
    """The payload's parts, or None if a frame is missing or wrong, and the ``claimed_end``."""
    parts: list[bytes] = []
    place, flag = 0, FIRST
    while flag in (FIRST, MIDDLE):
        if place + FRAME.size > len(data):
            return None, place + FRAME.size
        magic, word = FRAME.unpack_from(data, place)
        flag, length = divmod(word, 1 << LENGTH_BITS)
        if magic != MAGIC or flag not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST)):
            return None, 0
        place += FRAME.size
        parts.append(data[place : place + length])
        place += length
    return parts, place


def label_problem(label: float) -> str | None:
    """Why ``label`` is no class."""
    if 0 <= label <= MAX_LABEL and label == int(label):
        return None
    return f"its label, {label:.9g}, is not a whole number from 0 to {MAX_LABEL:,}"
