"""Read a folder that has no file for the whole set: by a file beside each photo, or by its subfolders."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ....data.sources.listing import files_below
from ....data.tables.cells import is_image
from ....data.tables.spellings import fold
from ....errors import UserError
from ..entries import Listing, Problems, ReadOptions
from ..matching import Matcher
from .class_folders import read_class_folders
from .labelme import is_labelme_file, read_labelme
from .voc import VocFolder, is_voc_file
from .yolo import classes_near, is_label_file
from .yolo_sets import read_yolo

log = logging.getLogger(__name__)


def read_folder(folder: Path, options: ReadOptions) -> Listing:
    names = files_below(folder)

    def files(suffix: str) -> list[Path]:
        found = [folder / name for name in names if name.lower().endswith(suffix)]
        return [file for file in found if not options.is_set_aside(file)]

    if any(map(is_voc_file, files(".xml"))):
        return VocFolder(folder, folder, options).read_all()
    read: Callable[[ReadOptions], Listing]
    if own := list(filter(is_labelme_file, files(".json"))):
        read = partial(read_labelme, folder, own)
    elif any(map(is_label_file, own := files(".txt"))):
        read = lambda options: read_yolo([folder], classes_near(folder), options)  # noqa: E731
    else:
        return _without_copies(read_class_folders(folder, names), options)
    stems = {file.stem for file in own}
    photos = [Path(name) for name in names if is_image(name)]
    if _are_sorted_by_class(photos, stems, partial(read, replace(options, problems=Problems(True)))):
        log.info("The folders in %s give the tags. To train on its boxes, set data.boxes to it.", folder)
        return _without_copies(read_class_folders(folder, names), options)
    return read(options)


def _are_sorted_by_class(photos: list[Path], annotated: set[str], read: Callable[[], Listing]) -> bool:
    """Whether folders that are named after classes say more than the files beside some of the photos."""
    folders = {fold(photo.parts[0]) for photo in photos if len(photo.parts) > 1}
    if not folders or folders & {"images", "jpegimages"}:
        return False
    with suppress(UserError):
        listing = read()
        if listing.class_numbers == {}:
            return True
        is_partial = len(photos) > len(annotated) or any(photo.stem not in annotated for photo in photos)
        return is_partial and any(fold(tag) in folders for entry in listing.entries for tag in entry.tags)
    return False


def _without_copies(listing: Listing, options: ReadOptions) -> Listing:
    """``data.boxes`` may be a folder among the classes' that has copies of the photos that were drawn on."""
    if options.boxes:
        folder = options.boxes if options.boxes.is_dir() else options.boxes.parent
        inside = {entry for entry in listing.entries if entry.path.parent.resolve().is_relative_to(folder)}
        others = Matcher([entry for entry in listing.entries if entry not in inside])
        if all(others.copies_of(entry.path) for entry in inside):
            listing.entries = others.photos
    return listing
