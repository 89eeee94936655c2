"""Read and write ``.npz`` proposals: an array an image, of 0-based, inclusive x1, y1, x2, y2.

A fifth column is a confidence from 0 to 1, and makes one of our files version 2. Others are passed over.
"""

import functools
import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ..photos import Photo
from .entries import MAX_BOXES, Boxes, Entry, as_boxes, reading

_MARK = b"fulgurite proposals "  # starts the zip comment, which NumPy does not show as an array
_PLAIN, _WITH_CONFIDENCE = _MARK + b"1", _MARK + b"2"
_MAX_COLUMNS = 8
_MAX_MEMBER_BYTES = MAX_BOXES * 4 * 8 + 2**16


def read_npz(file: Path) -> list[Entry]:
    """List the archive's images. It stays open for as long as its entries live."""
    archive = zipfile.ZipFile(file)
    if archive.comment.startswith(_MARK) and archive.comment not in (_PLAIN, _WITH_CONFIDENCE):
        raise ValueError("a later release of Fulgurite wrote it")
    return [
        Entry(member.filename.removesuffix(".npy"), file, functools.partial(_load, file, archive, member))
        for member in archive.infolist()
    ]


def _load(file: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Boxes:
    with reading(file, f"array {member.filename.removesuffix('.npy')}"):
        if member.file_size > _MAX_MEMBER_BYTES:
            raise ValueError(f"it has more than {MAX_BOXES:,} boxes")
        with archive.open(member) as stream:
            rows = np.lib.format.read_array(stream, allow_pickle=False)
        if rows.ndim == 2 and 4 < rows.shape[1] <= _MAX_COLUMNS and len(rows):
            if not ((rows[:, 4] >= 0) & (rows[:, 4] <= 1)).all():
                raise ValueError(
                    f"it has {rows.shape[1]} columns, and the fifth is no confidence from 0 to 1"
                )
            boxes = as_boxes(rows[:, :4], rows[:, 4])._replace(is_confidence=True)
        else:
            boxes = as_boxes(rows)
    boxes.corners[:, 2:] += 1
    return boxes


def write_npz(file: IO[bytes], photos: Sequence[Photo], proposals: Sequence[np.ndarray]) -> None:
    """Write whole-numbered boxes under the photos' ids, or their paths if ids repeat."""
    by_path = {photo.path: (photo, boxes) for photo, boxes in zip(photos, proposals, strict=True)}
    ids_repeat = max(Counter(str(photo.id) for photo, _ in by_path.values()).values()) > 1
    top = os.path.commonpath([path.parent for path in by_path])
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = _WITH_CONFIDENCE if any(boxes.shape[1] > 4 for boxes in proposals) else _PLAIN
        for path, (photo, boxes) in by_path.items():
            key = path.relative_to(top).as_posix() if ids_repeat else str(photo.id)
            dtype = np.float32 if boxes.shape[1] > 4 else np.uint16 if max(photo.size) <= 2**16 else np.uint32
            inclusive = (boxes - (0, 0, 1, 1, 0)[: boxes.shape[1]]).astype(dtype)
            with archive.open(f"{os.fsencode(key).decode(errors='replace')}.npy", "w") as member:
                np.lib.format.write_array(member, inclusive)


def is_our_npz(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.comment in (_PLAIN, _WITH_CONFIDENCE)
    except (OSError, zipfile.BadZipFile):
        return False
