"""Read every annotation file at a path, without looking for the photos that they name."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from fulgurite.data.lfs import is_lfs_pointer

from ....data.lfs import refuse_lfs_pointer
from ....data.sources.listing import files_below
from ....data.sources.outputs import MODEL_LABELLED
from ....errors import UnlabelledError, UserError
from ....system.hub import sha256_of
from ..entries import Listing, Problems, ReadOptions
from .coco import is_coco_file, read_coco
from .cvat import is_cvat_file, read_cvat
from .label_studio import is_label_studio_file, read_label_studio
from .labelme import is_labelme_file, read_labelme_file
from .parsing import holds, parse_json
from .tag_table import TagTable, is_table_of_boxes
from .voc import is_voc_file, read_voc_file
from .yolo import (
    Classes,
    classes_in_yaml,
    classes_near,
    is_label_file,
    is_names_file,
    read_label_file,
    read_yaml,
)
from .yolo_sets import labels_of_yaml

log = logging.getLogger(__name__)

_NOTE = rb"by Fulgurite\. No person has checked them|found by a detector that Fulgurite trained"
_SUFFIXES = (".json", ".xml", ".txt", ".csv", ".tsv")


def read_loose_files(path: Path, problems: Problems, *, only_drawn: bool = False) -> list[Listing]:
    """A listing for each file of annotations: ``path``, or those at any depth in it, in any formats.

    With ``only_drawn``, what our own commands wrote and nobody corrected is passed over.
    """
    options, folders = ReadOptions(problems, as_written=True), [path]
    classes: Callable[[Path], Classes] = cache(classes_near)

    def read(file: Path) -> list[Listing]:
        listing = _read(file, options, classes, is_named=file == path)
        if listing and only_drawn:
            _refuse_model_labelled(file)
        return [listing] if listing else []

    if path.is_file() and path.suffix.lower() in (".yaml", ".yml"):
        folders, own = labels_of_yaml(path), classes_in_yaml(path, read_yaml(path))
        classes = lambda _: own  # noqa: E731
    elif path.is_file() and is_names_file(path):
        folders = [path.parent]
    elif path.is_file():
        if path.suffix.lower() not in _SUFFIXES:
            raise UserError(
                f"{path} is no file of annotations.\n"
                "Give JSON, XML, CSV or YOLO's text files, or their folder. Unpack an archive."
            )
        return read(path)
    listings, passed_over = [], []
    for file in (folder / name for folder in folders for name in files_below(folder)):
        try:
            if file.suffix.lower() in (_SUFFIXES if path.is_dir() else (".txt",)):
                listings += read(file)
        except UnlabelledError as error:
            passed_over.append(error)
        except UserError as error:
            problems.refuse(str(error))
    if passed_over and not listings:
        raise passed_over[0]
    if passed_over:
        first = str(passed_over[0]).partition("\n")[0]
        log.info("Files passed over in %s: %d. %s", path, len(passed_over), first)
    return listings


def _read(
    file: Path, options: ReadOptions, classes: Callable[[Path], Classes], *, is_named: bool
) -> Listing | None:
    """None for a file that holds something else. One that ``is_named`` by the user says what it lacks."""
    if is_lfs_pointer(file):
        refuse_lfs_pointer(file)
    match file.suffix.lower():
        case ".json" if is_labelme_file(file):
            return Listing(file, [read_labelme_file(file, file.parent)])
        case ".json" if is_label_studio_file(file):
            return read_label_studio(file, options)
        case ".json" if is_named or is_coco_file(file):
            return read_coco(file, options)
        case ".xml" if is_cvat_file(file):
            return read_cvat(file, options)
        case ".xml" if is_named or is_voc_file(file):
            return Listing(file, [read_voc_file(file, file.stem)])
        case ".csv" | ".tsv" | ".txt" if is_table_of_boxes(file):
            return TagTable(file, options).read_all()
        case ".txt" if is_label_file(file):
            own = classes(file.parent)
            entry = read_label_file(file, file.parent, own, options.problems)
            return Listing(file, [entry], class_numbers=own.names)
    return None


def _refuse_model_labelled(file: Path) -> None:
    """A tool that saves a corrected file drops our note from it. YOLO's files have no room for one."""
    if file.name == "detections.csv" and (beside := file.with_suffix(".json")).exists():
        file = beside
    if file.suffix.lower() == ".txt":
        if any((folder / MODEL_LABELLED).exists() for folder in file.parents[:3]):
            raise UnlabelledError(
                f"{file} is in a model-labelled set, where corrected files look like the others.\n"
                "Copy the corrected ones and data.yaml to a folder of their own, and give that."
            )
    elif holds(file, _NOTE, within=4096) and not _was_edited(file):
        raise UnlabelledError(
            f"{file} has model-labelled boxes, and says that no person has checked them.\n"
            "Correct them in an annotation tool and give its export, or remove that note from the file."
        )


def _was_edited(file: Path) -> bool:
    """The folder of photos to correct records a digest of each file."""
    with suppress(UserError, OSError, LookupError, TypeError):
        written = parse_json(file.with_name(MODEL_LABELLED))["sha256"][file.name]
        return bool(sha256_of(file) != written)
    return False
