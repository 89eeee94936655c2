"""Give the entries of an annotation file their photos on the disk."""

import os
from collections.abc import Sequence
from pathlib import Path

from ....data.sources.listing import files_below
from ....data.tables.cells import is_image
from ..entries import Entry, ReadOptions


def find_photos(entries: list[Entry], source: Path, options: ReadOptions, split: str = "") -> list[Entry]:
    """Each entry takes the first of its names that fits one photo. That path becomes its name and id."""
    if options.as_written or not entries:
        return entries
    finder = options.image_finder([name for entry in entries for name in entry.names], source, split)
    photos: dict[str, Entry] = {}
    for entry in entries:
        found = [finder.find(name) for name in entry.names]
        entry.name, entry.not_found = next((each for each in found if not each[1]), found[0])
        entry.folder, entry.id, entry.other_names = finder.folder, entry.name, ()
        first = photos.setdefault(entry.place if entry.not_found else entry.name, entry)
        if not first.annotations:
            photos[entry.place if entry.not_found else entry.name] = entry
        elif entry.annotations and entry.annotations != first.annotations:
            options.problems.refuse(f"{first.place} and {entry.place} both annotate {entry.path}. Keep one.")
    entries = list(photos.values())
    if any(entry.name.startswith("../") and not entry.not_found for entry in entries):
        name_from_one_folder(entries)
    return entries


def name_from_one_folder(entries: Sequence[Entry]) -> None:
    """Name the entries from the deepest folder that holds all their photos."""
    paths = [Path(os.path.normpath(entry.path)) for entry in entries]
    found = [path for path, entry in zip(paths, entries, strict=True) if not entry.not_found]
    top = Path(os.path.commonpath([path.parent for path in found or paths]))
    for entry, path in zip(entries, paths, strict=True):
        entry.folder, entry.name = top, Path(os.path.relpath(path, top)).as_posix()
        entry.id = entry.name


def warn_of_unannotated(entries: Sequence[Entry], folder: Path, kind: str, options: ReadOptions) -> None:
    """Name the photos in ``folder`` that lack the file which each of the others there has."""
    if entries and entries[0].folder.is_relative_to(folder):
        annotated = {entry.path for entry in entries}
        if others := [n for n in files_below(folder) if is_image(n) and folder / n not in annotated]:
            options.problems.warn(
                f"{len(others):,} images in {folder} have no {kind} file and are left out, "
                f"such as {others[0]}. Give an empty scene a file without objects."
            )
