"""List folders, leaving out hidden files, system files and our own outputs."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fulgurite.data.images.folders import is_hidden, superseded
from fulgurite.data.images.formats import IMAGE_SUFFIXES

from ...errors import UserError
from .outputs import our_names

log = logging.getLogger(__name__)


def visible_entries(folder: Path, left_out: Counter[str] | None = None) -> list[os.DirEntry[str]]:
    """List ``folder``, sorted, less what operating systems, editors and our own commands leave there.

    An original such as ``a.cr2`` gives way to the ``a.jpg`` beside it, and is counted in ``left_out``.
    """
    try:
        with os.scandir(folder) as entries:
            found = {e.name: e for e in entries if not is_hidden(e.name)}
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    names = found.keys() - our_names(folder, found.keys())
    for name in superseded(names):
        if not found[name].is_dir():
            names.remove(name)
            if left_out is not None:
                left_out[f"{Path(name).suffix.lower()} with a copy in another format"] += 1
    return [found[name] for name in sorted(names)]


def files_below(folder: Path) -> list[str]:
    """The visible files at any depth, sorted, named from ``folder`` with forward slashes."""
    left_out: Counter[str] = Counter()
    names = [name[1:] for name in walk(folder, "", above=(), left_out=left_out)]
    report_left_out(folder, left_out)
    return names


def image_folders(entries: Iterable[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    """The folders among ``entries`` that hold an image at any depth, each searched only on its turn."""
    for entry in entries:
        if entry.is_dir() and os.access(entry, os.R_OK):
            names = walk(Path(entry), "", above=(Path(entry).parent,))
            if any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
                yield entry


def walk(
    folder: Path, prefix: str, above: tuple[Path, ...], left_out: Counter[str] | None = None
) -> Iterator[str]:
    """Names of the files below ``folder``. Links are followed, unless they lead back to a folder above."""
    if folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in above):
        return
    for entry in visible_entries(folder, left_out):
        if entry.is_dir():
            yield from walk(Path(entry), f"{prefix}/{entry.name}", (*above, folder), left_out)
        else:
            yield f"{prefix}/{entry.name}"


def report_left_out(folder: Path, left_out: Counter[str]) -> None:
    if left_out:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common())
        log.info("Files left out of %s: %s.", folder, counts)
