"""A ``.rec`` with the files beside it, its ``.idx`` and ``property``."""

import io
import logging
import re
from contextlib import suppress
from pathlib import Path

from fulgurite.data.recordio.cache import load_index
from fulgurite.data.recordio.errors import RecordIOError
from fulgurite.data.recordio.paths import files_in, find_beside, find_idx, is_rec

from ....errors import UserError
from ...images.decode import UnreadableImageError, upright_size
from ...lfs import refuse_lfs_pointer
from .images import RecordImages

log = logging.getLogger(__name__)

_PROPERTY_BYTES = 4096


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
