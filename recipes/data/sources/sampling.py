"""Sample a few images from all over a set, without listing the whole of it."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from fulgurite.data.images.formats import IMAGE_SUFFIXES

from .label_list import read_label_list
from .layouts import find_parts, find_splits
from .listing import visible_entries

_LIST_ROWS = 50_000


def sample_images(root: Path, seed: int, val_root: Path | None = None) -> Iterator[Path]:
    """The training images under ``root`` in a seeded order, lazily. They need not have classes.

    ``root`` is a folder, one image, or a label list, of which only the start is read.
    """
    rng = random.Random(seed)
    if root.is_dir():
        folder = find_parts(root, val_root)[0] or root
        return _round_robin(folder, rng, {val_root.resolve()} - {folder.resolve()} if val_root else set())
    if root.name.lower().endswith(IMAGE_SUFFIXES):
        return iter([root])
    names = [name for name, _ in itertools.islice(read_label_list(find_splits(root)[0] or root), _LIST_ROWS)]
    rng.shuffle(names)
    return (root.parent / name for name in names)


def _round_robin(folder: Path, rng: random.Random, visited: set[Path]) -> Iterator[Path]:
    """One image from each entry of ``folder``, then a second from each. A folder is listed on its turn."""
    if folder.resolve() in visited:  # through a link
        return
    visited.add(folder.resolve())
    entries = visible_entries(folder)
    rng.shuffle(entries)
    unfinished: deque[Iterator[Path]] = deque()
    for entry in entries:
        if entry.is_dir():
            unfinished.append(_round_robin(Path(entry), rng, visited))
            yield from itertools.islice(unfinished[-1], 1)
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield Path(entry)
    while unfinished:
        if path := next(images := unfinished.popleft(), None):
            unfinished.append(images)
            yield path
