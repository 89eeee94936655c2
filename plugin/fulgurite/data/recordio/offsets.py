"""Where each record starts: as the ``.idx`` says, or as a search of the whole ``.rec`` finds."""

import warnings
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from .errors import stale_idx
from .frames import FIRST, LENGTH_BITS, MAGIC, SMALLEST_RECORD

_SEARCH_BYTES = 2**24
_LONGEST_LINE = 44  # two 64-bit numbers, a tab and a line end


def read_idx(idx: Path, rec: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Keys and byte offsets, int64 ``[N]``, in the order of the file ``rec``, which has ``size`` bytes."""
    if idx.stat().st_size > _LONGEST_LINE * (size // SMALLEST_RECORD) + 2**20:
        raise stale_idx(
            idx, rec, f"it lists more than {size:,} bytes can hold, unless {rec.name} is truncated"
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # about an empty file
            rows = np.loadtxt(idx, np.int64, encoding="utf-8-sig", ndmin=2)
    except ValueError as error:
        detail = str(error).partition(" at row")[0][:100]
        raise stale_idx(idx, rec, f"each line must be a key, a tab and a byte offset ({detail})") from None
    if not len(rows) or rows.shape[1] != 2 or rows.min() < 0:
        raise stale_idx(idx, rec, "it must have lines of a key, a tab and a byte offset, both from 0 up")
    order = np.argsort(rows[:, 1], kind="stable")
    keys, starts = rows[:, 0][order], rows[:, 1][order]
    if starts[0]:
        raise stale_idx(idx, rec, "it lacks the first record")
    if (wrong := (np.diff(starts) < SMALLEST_RECORD) | (starts[1:] & 3 > 0)).any():
        place = wrong.argmax() + 1
        raise stale_idx(
            idx, rec, f"no further record can start at byte {starts[place]}, as key {keys[place]} does"
        )
    return keys, starts


def search_starts(file: IO[bytes], size: int) -> np.ndarray:
    """Byte offsets of the records, int64 ``[N]``. No payload holds the magic, so no length is followed."""
    found = [np.zeros(1, np.int64)]  # the first record counts even if it is damaged
    with tqdm(
        total=size, desc="Finding records", unit="B", unit_scale=True, delay=1, leave=False
    ) as progress:
        for start in range(4, size, _SEARCH_BYTES):
            file.seek(start)
            data = file.read(_SEARCH_BYTES + 4)
            words = np.frombuffer(data, "<u4", len(data) // 4)
            frames = np.flatnonzero(words[:-1] == MAGIC)
            found.append(start + 4 * frames[words[frames + 1] >> LENGTH_BITS <= FIRST])
            progress.update(_SEARCH_BYTES)
    return np.concatenate(found)
