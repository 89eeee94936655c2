"""Keeps an index that took a pass over a large file in the user's cache, away from the data."""

import hashlib
import logging
import os
from pathlib import Path

import numpy as np

from ...cache import UserCache
from .index import Index, build_index

log = logging.getLogger(__name__)

_VERSION = 1


def load_index(rec: Path, idx: Path | None) -> Index:
    """Index ``rec``, and log what is odd about it. A cached index holds while both files are untouched."""
    cache = UserCache("records", "the index", logging.INFO)
    name = f"{hashlib.sha256(os.fsencode(rec.resolve())).hexdigest()[:32]}.npz"
    stats = [path.stat() for path in (rec, idx) if path]
    stamp = str([_VERSION, *((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)])
    saved = cache.load(name) or {}
    if saved.keys() == {"stamp", "warnings", *Index._fields} and saved["stamp"] == stamp:
        index, warnings = Index(*(saved[field] for field in Index._fields)), saved["warnings"].tolist()
    else:
        index, warnings, was_slow = build_index(rec, idx)
        if was_slow:
            cache.save(name, {"stamp": stamp, "warnings": np.array(warnings, str), **index._asdict()})
    for warning in warnings:
        log.warning("In %s, %s.", rec, warning)
    return index
