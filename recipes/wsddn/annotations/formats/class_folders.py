"""Read a folder a class, with the photos at any depth in it."""

import logging
from itertools import zip_longest
from pathlib import Path

from ....data.sources.image_names import IMAGE_FOLDERS
from ....data.sources.layouts import TRAIN_FOLDERS, VALIDATION_FOLDERS
from ....data.tables.cells import is_image
from ....errors import UnlabelledError
from ..entries import Annotation, Entry, Listing

log = logging.getLogger(__name__)

_NO_CLASSES = {*IMAGE_FOLDERS, *TRAIN_FOLDERS, *VALIDATION_FOLDERS}


def read_class_folders(root: Path, files: list[str]) -> Listing:
    """``files`` are all below ``root``. The classes take turns, so ``data.limit`` keeps some of each."""
    classes: dict[str, list[Entry]] = {}
    loose = []
    for name in filter(is_image, files):
        tag, slash, _ = name.partition("/")
        if slash:
            classes.setdefault(tag, []).append(Entry(root, name, name, str(root / tag), [Annotation(tag)]))
        else:
            loose.append(name)
    folders = {tag.lower() for tag in classes}
    if folders <= _NO_CLASSES or folders & {"images", "jpegimages"}:
        cure = "Give a folder for each class, a CSV of files and tags, or annotations in COCO, VOC, YOLO, "
        cure += "LabelMe, CVAT or Label Studio form."
        if not (classes or loose):
            raise UnlabelledError(f"{root} holds no images.\n{cure}")
        raise UnlabelledError(
            f"{root} holds images without tags.\n{cure}\n"
            "If all show one kind of object, one folder is enough: "
            f"move them into a folder that is named after it, such as {root / 'cat'}."
        )
    if loose:
        log.warning("%d images in %s are in no class's folder, such as %s.", len(loose), root, loose[0])
    entries = [entry for turn in zip_longest(*classes.values()) for entry in turn if entry]
    return Listing(root, entries, of_folders=True)
