"""Writes a training set in InsightFace's layout."""

import itertools
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from fulgurite.data.recordio.frames import MAX_LABEL, MAX_RECORD_BYTES, pack

from ....errors import UserError

FILES = ("train.rec", "train.idx", "property")


def write_records(folder: Path, images: Iterable[tuple[int, bytes]], size: tuple[int, int]) -> int:
    """Write ``FILES``, none of which may exist, and give the number of images.

    Args:
        folder: Where to.
        images: Each one's label and encoded bytes. Labels rise from 0 without gaps.
        size: ``(H, W)``, for ``property``.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        records, index, description = (stack.enter_context((folder / name).open("xb")) for name in FILES)
        bounds = _write_images(records, index, images)
        description.write(f"{len(bounds) - 1},{size[0]},{size[1]}".encode())
    return bounds[-1] - 1


def _write_images(records: IO[bytes], index: IO[bytes], images: Iterable[tuple[int, bytes]]) -> list[int]:
    """Give each identity's first key, and then the key after the last image."""

    def append(key: int, record: bytes) -> None:
        index.write(b"%d\t%d\n" % (key, records.tell()))
        records.write(record)

    append(0, pack(0, (0, 0)))  # filled in once the counts are known
    bounds: list[int] = []
    key = 0
    for key, (label, image) in enumerate(images, start=1):
        if label == len(bounds) <= MAX_LABEL:
            bounds.append(key)
        elif label < 0 or label != len(bounds) - 1:
            raise ValueError(f"image {key} has label {label}: labels must rise from 0 without gaps")
        record = pack(key, float(label), image)
        if not image or len(record) > MAX_RECORD_BYTES:
            raise UserError(
                f"Image {key:,} has {len(image):,} bytes, but a record holds 1 byte to "
                f"{MAX_RECORD_BYTES >> 20} MiB. Replace or remove it."
            )
        append(key, record)
    if not bounds:
        raise UserError("There is no image to write. Check the path of the images.")
    bounds.append(key + 1)
    for key, span in enumerate(itertools.pairwise(bounds), start=bounds[-1]):
        append(key, pack(key, span))
    records.seek(0)
    records.write(pack(0, (bounds[-1], key + 1)))
    return bounds
