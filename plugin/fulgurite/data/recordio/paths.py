"""Finds a ``.rec`` and the files beside it, in any letter case."""

import re
from pathlib import Path

from .errors import RecordIOError


def is_rec(name: str) -> bool:
    return name.lower().endswith(".rec")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def find_beside(rec: Path, name: str) -> Path | None:
    """The file ``name`` in the folder of ``rec``. The given letter case comes first."""
    found = [path for path in files_in(rec.parent) if path.name.lower() == name.lower() and path.is_file()]
    return min(found, key=lambda path: path.name != name, default=None)


def find_idx(rec: Path) -> Path | None:
    return find_beside(rec, f"{rec.stem}.idx")


def find_training_rec(folder: Path) -> Path:
    """The folder's only ``.rec``. Of several, ``train.rec``, or else ``NAME_train.rec``."""
    recs = [path for path in files_in(folder) if is_rec(path.name) and path.is_file()]
    if not recs:
        raise FileNotFoundError(f"{folder} holds no .rec file. Give the file, or the folder that it is in.")
    for pattern in ("train", ".*[-_. ]train", ".*"):
        if len(found := [rec for rec in recs if re.fullmatch(pattern, rec.stem.lower())]) == 1:
            return found[0]
    names = ", ".join(rec.name for rec in recs)
    raise RecordIOError(f"{folder} holds several .rec files ({names}). Give the path of one.")
