"""Keeps an index that took a pass over a large file in the user's cache, away from the data."""

import hashlib
import logging
import os
import zipfile
from pathlib import Path

import numpy as np

from ....system.output_folder import atomic_write
from .index import Index, Indexed

log = logging.getLogger(__name__)

VERSION = 1


class IndexCache:
    """One entry for a ``.rec``'s path. It holds while that file and its ``.idx`` are untouched."""

    def __init__(self, rec: Path, idx: Path | None) -> None:
        folder = Path(
            os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "fulgurite", "records"
        )
        self.path = folder / f"{hashlib.sha256(os.fsencode(rec.resolve())).hexdigest()[:32]}.npz"
        stats = [path.stat() for path in (rec, idx) if path]
        self._stamp = str([VERSION, *((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)])

    def load(self) -> Indexed | None:
        try:
            with self.path.open("rb") as file, np.load(file) as kept:  # each array has a checksum
                if kept["stamp"] != self._stamp:
                    return None
                return Indexed(Index(*(kept[name] for name in Index._fields)), kept["warnings"].tolist())
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None

    def save(self, indexed: Indexed) -> None:
        own = self.path.with_suffix(f".{os.getpid()}")  # every rank may be writing
        try:
            with atomic_write(own) as file:
                np.savez(
                    file,
                    stamp=self._stamp,
                    warnings=np.array(indexed.warnings, str),
                    **indexed.images._asdict(),
                )
            own.replace(self.path)
        except OSError as error:
            log.info(
                "Cannot keep the index in %s: %s. Set XDG_CACHE_HOME to another folder.", own.parent, error
            )
