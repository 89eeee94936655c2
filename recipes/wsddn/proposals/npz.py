"""Read and write ``.npz`` proposals: an array an image, of 0-based, inclusive x1, y1, x2, y2."""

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

_MARK, _VERSION = b"fulgurite proposals ", b"1"  # the zip comment, which NumPy does not show as an array
_MAX_MEMBER_BYTES = MAX_BOXES * 4 * 8 + 2**16


def read_npz(file: Path) -> list[Entry]:
    """List the archive's images. It stays open for as long as its entries live."""
    archive = zipfile.ZipFile(file)
    if archive.comment.startswith(_MARK) and archive.comment != _MARK + _VERSION:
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
            boxes = as_boxes(np.lib.format.read_array(stream, allow_pickle=False))
    boxes.corners[:, 2:] += 1
    return boxes


def write_npz(file: IO[bytes], photos: Sequence[Photo], proposals: Sequence[np.ndarray]) -> None:
    """Write whole-numbered boxes ``[R, 4]`` under the photos' ids, or their paths if ids repeat."""
    by_path = {photo.path: (photo, boxes) for photo, boxes in zip(photos, proposals, strict=True)}
    ids_repeat = max(Counter(str(photo.id) for photo, _ in by_path.values()).values()) > 1
    top = os.path.commonpath([path.parent for path in by_path])
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = _MARK + _VERSION
        for path, (photo, boxes) in by_path.items():
            key = path.relative_to(top).as_posix() if ids_repeat else str(photo.id)
            inclusive = (boxes - (0, 0, 1, 1)).astype(np.uint16 if max(photo.size) <= 2**16 else np.uint32)
            with archive.open(f"{os.fsencode(key).decode(errors='replace')}.npy", "w") as member:
                np.lib.format.write_array(member, inclusive)


def is_our_npz(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.comment == _MARK + _VERSION
    except (OSError, zipfile.BadZipFile):
        return False
