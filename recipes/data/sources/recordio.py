"""Read and write RecordIO files for the recipes. The format itself is in ``fulgurite.data``."""

import functools
import io
import itertools
import logging
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, upright_size
from fulgurite.data.recordio.cache import load_index
from fulgurite.data.recordio.errors import DamagedRecordError, RecordIOError
from fulgurite.data.recordio.frames import MAX_LABEL, MAX_RECORD_BYTES, pack
from fulgurite.data.recordio.paths import files_in, find_beside, find_idx, is_rec
from fulgurite.data.recordio.reader import RecordReader

from ...errors import UserError
from ...settings import Fit
from ..images.resized import decode_image
from ..lfs import refuse_lfs_pointer
from .files import ImageFiles

log = logging.getLogger(__name__)

_PROPERTY_BYTES = 4096
FILES = ("train.rec", "train.idx", "property")


class RecordImages(RecordReader, ImageFiles):
    """Images named like ``train.rec, record 17``, in classes named by their labels."""

    names_are_indices = True

    @functools.cached_property
    def folder(self) -> Path:  # type: ignore[override]
        return self.rec.parent

    @functools.cached_property
    def class_names(self) -> list[str]:  # type: ignore[override]
        return list(map(str, self.class_labels.tolist()))

    @property
    def packed_in(self) -> Path:
        return self.rec

    def name(self, index: int) -> str:
        return f"{self.rec.name}, record {self.keys[index]}"

    def named(self, names: Iterable[str]) -> np.ndarray:
        matches = (re.fullmatch(r".*, record (\d{1,18})", name) for name in names)
        return np.isin(self.keys, [int(match[1]) for match in matches if match])

    def encoded(self, index: int) -> bytes:
        try:
            return super().encoded(index)
        except DamagedRecordError as error:
            raise UnreadableImageError(str(error)) from None
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        return decode_image(io.BytesIO(self.encoded(index)), size, fit)


def open_records(rec: Path) -> RecordImages:
    """Raises ``UserError`` for a truncated file or a stale ``.idx``."""
    try:
        idx = find_idx(rec)
        for file in filter(None, (rec, idx)):
            refuse_lfs_pointer(file)
        images = RecordImages(rec, load_index(rec, idx))
        is_described = rec.stem.lower() == "train" or sum(is_rec(p.name) for p in files_in(rec.parent)) == 1
        if is_described and len(images) and (description := find_beside(rec, "property")):
            _compare_property(description, images)
    except RecordIOError as error:
        raise UserError(str(error)) from None
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or rec}: {error.strerror}. Check the file.") from None
    return images


def _compare_property(path: Path, images: RecordImages) -> None:
    """The records decide, so a ``property`` that says otherwise is only reported."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        match = re.fullmatch(r"\W*(\d{1,18})\W+(\d{1,9})\W+(\d{1,9})\W*", file.read(_PROPERTY_BYTES))
    if not match:
        log.warning("%s is passed over: it is not classes,height,width, such as 93431,112,112.", path)
        return
    classes, height, width = map(int, match.groups())
    names, cure = images.class_names, "The records are followed. If none is missing, correct or remove it."
    if classes not in (len(names), int(names[-1]) + 1):
        found = f"{len(names):,}, labelled {names[0]} to {names[-1]}"
        log.warning(
            "%s says %s classes, but %s has %s. %s", path, f"{classes:,}", images.rec.name, found, cure
        )
    with suppress(UnreadableImageError):
        if (size := upright_size(io.BytesIO(images.encoded(0)))) != (height, width):
            log.warning(
                "%s says %d×%d pixels, but %s has %d×%d. Correct or remove it.",
                *(path, height, width, images.name(0), *size),
            )


def write_records(folder: Path, images: Iterable[tuple[int, bytes]], size: tuple[int, int]) -> int:
    """Write ``FILES`` in InsightFace's layout, none of which may exist, and give the number of images.

    ``images`` are each one's label and encoded bytes. Labels rise from 0 without gaps.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        records, index, description = (stack.enter_context((folder / name).open("xb")) for name in FILES)

        def append(key: int, record: bytes) -> None:
            index.write(b"%d\t%d\n" % (key, records.tell()))
            records.write(record)

        append(0, pack(0, (0, 0)))  # filled in once the counts are known
        bounds: list[int] = []  # each identity's first key, and then the key after the last image
        count = 0
        for count, (label, image) in enumerate(images, start=1):
            if label == len(bounds) <= MAX_LABEL:
                bounds.append(count)
            elif label < 0 or label != len(bounds) - 1:
                raise ValueError(f"image {count} has label {label}: labels must rise from 0 without gaps")
            record = pack(count, float(label), image)
            if not image or len(record) > MAX_RECORD_BYTES:
                raise UserError(
                    f"Image {count:,} has {len(image):,} bytes, but a record holds 1 byte to "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Replace or remove it."
                )
            append(count, record)
        if not count:
            raise UserError("There is no image to write. Check the path of the images.")
        bounds.append(count + 1)
        for key, span in enumerate(itertools.pairwise(bounds), start=count + 1):
            append(key, pack(key, span))
        records.seek(0)
        records.write(pack(0, (count + 1, count + len(bounds))))
        description.write(f"{len(bounds) - 1},{size[0]},{size[1]}".encode())
    return count
