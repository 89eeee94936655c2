"""Which records of a ``.rec`` hold an image, and their labels, from as few reads as the layout allows."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .errors import RecordIOError, stale_idx, truncated
from .frames import FRAME, MAGIC_BYTES, claimed_end, label_problem
from .headers import Headers, Kind, read_at
from .identities import IDENTITY_BYTES, end_of_images, mixed_identities, read_around_identities
from .offsets import read_idx, search_starts

log = logging.getLogger(__name__)

FULL_SCAN_RECORDS = 100_000  # up to this many records, every header is read
_SPOT_CHECKS = 2000
_PEEK_BYTES = 2**24
_ALWAYS_ALLOWED = 3  # bad records that a file of any size may have and still be opened


class Index(NamedTuple):
    """The images in the order of their keys, ``[N]`` each.

    A record that may be an image but is damaged has another's label. Reading it says what is wrong.
    """

    keys: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray


def build_index(rec: Path, idx: Path | None) -> tuple[Index, list[str], bool]:
    """Give the index, what to warn of, and whether it took reading every header of a large file.

    Raises:
        RecordIOError: The file is truncated, ``idx`` is stale, or over 1% of the records are bad.
    """
    size = rec.stat().st_size
    with rec.open("rb", buffering=0) as file:
        if read_at(file, 0, 4) != MAGIC_BYTES:
            raise RecordIOError(
                f"{rec} is empty, or is no RecordIO file.\nCopy, download or unpack it again."
            )
        if idx:
            keys, starts = read_idx(idx, rec, size)
            headers = Headers(file, starts, size)
            _spot_check(headers, keys, size, rec, idx)
        else:
            log.info("There is no %s, so all of %s is searched for records.", f"{rec.stem}.idx", rec)
            headers = Headers(file, search_starts(file, size), size, with_ids=True)
            headers.read()
            keys = _keys_from_ids(headers)
            _check_last_record(headers, size, rec)
        order = np.argsort(keys, kind="stable")
        if idx and (twice := np.diff(keys[order]) == 0).any():
            raise stale_idx(idx, rec, f"it lists key {keys[order[twice.argmax()]]} twice")
        end = end_of_images(headers, keys)
        if end and len(keys) > FULL_SCAN_RECORDS:
            read_around_identities(headers, keys, order, end)
        else:
            headers.read()
        _check_records(headers, keys, rec, idx)
    warnings = _missing_images(headers, keys, end, rec, idx) if end else []
    if end and len(mixed := mixed_identities(headers, keys, order)):
        warnings.append(
            f"the label changes within an identity at {len(mixed):,} images, first at record {mixed[0]}. "
            "Each image's own label is used"
        )
    lost = (headers.kinds == Kind.DAMAGED) & (headers.lengths <= IDENTITY_BYTES)
    warnings += [
        f"record {key} is damaged. It is too short for an image, and is left out" for key in keys[lost]
    ]
    images = _index_of(headers, keys, order[((headers.kinds != Kind.NO_IMAGE) & ~lost)[order]])
    return images, warnings, len(keys) > FULL_SCAN_RECORDS and bool(headers.kinds.all())


def _keys_from_ids(headers: Headers) -> np.ndarray:
    """Most writers repeat the key in the header. Failing that, records are numbered as they come."""
    ids = np.sort(headers.ids)
    return headers.ids if ids[0] >= 0 and np.diff(ids).all() else np.arange(len(ids))


def _spot_check(headers: Headers, keys: np.ndarray, size: int, rec: Path, idx: Path) -> None:
    """A few reads from all over the file, before the many."""
    inside = int(np.searchsorted(headers.starts, size - FRAME.size, side="right"))
    sample = np.zeros(len(keys), bool)
    sample[np.linspace(0, inside - 1, min(inside, _SPOT_CHECKS)).astype(int)] = True
    sample[-1] = False
    if inside < len(keys):
        sample[max(inside - 1, 0)] = False
    headers.read(sample)
    _check_records(headers, keys, rec, idx)
    if inside < len(keys):
        raise truncated(rec, f"it has {size:,} bytes, but {idx.name} has a record at {headers.starts[-1]:,}")
    _check_last_record(headers, size, rec)


def _check_last_record(headers: Headers, size: int, rec: Path) -> None:
    data = headers.bytes_at(-1)
    end = claimed_end(data)
    rest = data[end + -end % 4 :]
    is_cut_frame = 0 < len(rest) < FRAME.size and MAGIC_BYTES.startswith(rest[:4])  # too short to be found
    if headers.starts[-1] + len(data) == size and (end > len(data) or is_cut_frame):
        raise truncated(rec, f"it ends within a record, after {size:,} bytes")


def _missing_images(headers: Headers, keys: np.ndarray, end: int, rec: Path, idx: Path | None) -> list[str]:
    """A cut between two records shows only here. With an ``idx`` that fits, the count is wrong instead."""
    if keys.max() >= end - 1:
        return []
    evidence = f"record 0 counts {end - 1:,} images, but the keys end at {keys.max():,}"
    has_identities = keys.max() > 0 and headers.kinds[keys.argmax()] == Kind.NO_IMAGE
    if idx is None and not has_identities:
        raise truncated(rec, evidence)
    return [f"{evidence}. The images that are there are used"]


def _check_records(headers: Headers, keys: np.ndarray, rec: Path, idx: Path | None) -> None:
    allowed = max(_ALWAYS_ALLOWED, int(np.count_nonzero(headers.kinds)) // 100)
    damaged, unlabelled = (np.flatnonzero(headers.kinds == kind) for kind in (Kind.DAMAGED, Kind.BAD_LABEL))
    if len(damaged):
        _check_damage(headers, damaged, allowed, rec, idx)
    if len(unlabelled) > allowed or (len(unlabelled) and not (headers.kinds == Kind.IMAGE).any()):
        raise RecordIOError(
            f"{rec}, record {keys[unlabelled[0]]}: {label_problem(headers.labels[unlabelled[0]])}. Over 1% "
            "of the records are like it.\nWrite the file again, with each image's class as its first label."
        )


def _check_damage(headers: Headers, damaged: np.ndarray, allowed: int, rec: Path, idx: Path | None) -> None:
    evidence = f"over 1% of the records are damaged, such as that at byte {headers.starts[damaged[0]]:,}"
    if idx is None:  # a search does not see the records of a stretch that is wiped out
        room = np.diff(headers.starts, append=rec.stat().st_size)
        sound = np.delete(room, damaged)
        if not len(sound) or len(damaged) > allowed or room[damaged].sum() > 2 * allowed * sound.mean():
            raise RecordIOError(f"In {rec}, {evidence}.\nCopy, download or unpack it again.")
        return
    for place in damaged[:_SPOT_CHECKS]:
        data = headers.bytes_at(place, _PEEK_BYTES)
        if (end := claimed_end(data)) and data.startswith(MAGIC_BYTES, end := end + -end % 4):
            raise stale_idx(idx, rec, f"it lacks the record at byte {headers.starts[place] + end:,}")
    if len(damaged) > allowed:
        raise stale_idx(idx, rec, f"it is stale, or else {evidence}")


def _index_of(headers: Headers, keys: np.ndarray, images: np.ndarray) -> Index:
    labels, faulty = headers.labels[images], headers.kinds[images] >= Kind.BAD_LABEL
    if faulty.any():
        labels[faulty] = 0 if faulty.all() else labels[faulty.argmin()]
    return Index(keys[images], headers.starts[images], headers.lengths[images], labels.astype(np.int32))
