"""Detect the annotation format of a path, and the splits that it holds."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from fulgurite.data.lfs import is_lfs_pointer

from ....data.lfs import refuse_lfs_pointer
from ....data.sources.image_names import ANNOTATION_FOLDERS, subfolder
from ....data.sources.listing import files_below, image_folders, visible_entries
from ....data.sources.outputs import is_our_output
from ....data.tables.cells import is_image
from ....data.tables.reader import is_image_table
from ....data.tables.split_columns import ROLES, role_of
from ....errors import UserError, quote_some
from ..entries import Listing, Reader, ReadOptions, Source, split_name
from .beside import read_folder
from .coco import is_coco_file, read_coco, splits_of_images
from .cvat import is_cvat_file, read_cvat
from .label_studio import has_annotations, is_label_studio_file, read_label_studio
from .labelme import is_labelme_file, read_labelme
from .parsing import holds
from .tag_table import TagTable, is_table_of_boxes
from .voc import VocFolder
from .yolo import classes_near, is_label_file, is_names_file
from .yolo_sets import from_yaml, lists_labelled_photos, read_yolo, yolo_set

log = logging.getLogger(__name__)

_TABLES = (".csv", ".tsv", ".txt")


def find_source(path: Path, options: ReadOptions) -> Source:
    """Find the annotations at ``path``. Files go before folders' names, and nearer ones before deeper."""
    if not path.is_dir():
        return _file(path, options)
    if source := _annotated(path, options) or _split_folders(path, options) or _nested(path, options):
        return source
    return Source(path, whole=partial(read_folder, path, options))


def _file(file: Path, options: ReadOptions) -> Source:
    sets = next((folder for folder in file.parents[:2] if folder.name.lower() == "imagesets"), None)
    if sets and (voc := _voc(sets.parent, options)):
        return Source(sets.parent, whole=partial(voc.read_split, file))
    suffix = file.suffix.lower()
    folder = file.parent.parent if file.parent.name.lower() in ANNOTATION_FOLDERS else file.parent
    if suffix in (".yaml", ".yml"):
        return from_yaml(file, options)
    is_table = suffix in _TABLES and is_image_table(file)
    if (is_names_file(file) and not is_table) or suffix == ".data":
        return find_source(folder, options)
    if (is_label_file(file) and not is_table) or lists_labelled_photos(file):
        return Source(folder, whole=partial(read_yolo, [file], classes_near(file.parent), options))
    if suffix in (".json", ".xml"):
        listing = _reader(file, options)()
        splits: dict[str, Reader] = {name: partial(listing.part, name) for name in splits_of_images(listing)}
        return Source(folder, splits, lambda: listing)
    if suffix not in _TABLES:
        raise UserError(
            f"{file} is not JSON, XML, YOLO's data.yaml or a CSV of tags.\n"
            "Give the folder of the images, save a spreadsheet as CSV, and unpack an archive."
        )
    table = TagTable(file, options)
    return Source(folder, table.splits, table.read_all)


def _reader(file: Path, options: ReadOptions) -> Reader:
    match file.suffix.lower():
        case ".json" if is_labelme_file(file):
            return partial(read_labelme, file, [file], options)
        case ".json":
            return partial(read_label_studio if is_label_studio_file(file) else read_coco, file, options)
        case ".xml" if is_cvat_file(file):
            return partial(read_cvat, file, options)
        case ".xml":
            return partial(VocFolder(file.parent, file.parent, options).read_file, file)
    return lambda: TagTable(file, options).read_all()


def _with_split_columns(
    splits: dict[str, Reader], files: dict[str, Path], options: ReadOptions
) -> dict[str, Reader]:
    """A training table may set some of its own rows aside, as ``train.csv`` does beside a ``test.csv``."""
    for name, file in files.items():
        if role_of(name) in ("train", "trainval") and file.suffix.lower() in _TABLES:
            table = TagTable(file, options)
            splits[name] = table.read_all
            if len(table.splits) > 1:
                del splits[name]
                for part, read in table.splits.items():
                    own = name if role_of(part) == role_of(name) else part
                    splits[f"{name}_{part}" if own in splits else own] = read
    return splits


def _voc(folder: Path, options: ReadOptions) -> VocFolder | None:
    annotations = subfolder(folder, *ANNOTATION_FOLDERS)
    if annotations and not options.is_set_aside(annotations):
        files = (annotations / name for name in files_below(annotations) if name.lower().endswith(".xml"))
        if not all(map(is_cvat_file, files)):
            return VocFolder(folder, annotations, options)
    return None


def _annotated(folder: Path, options: ReadOptions) -> Source | None:
    """The set whose annotations lie in ``folder``, or in its folder for them."""
    if voc := _voc(folder, options):
        lists = voc.split_lists()
        if not lists and (tables := _split_tables_of_boxes(folder, options)):
            return Source(folder, tables, voc.read_all)
        return Source(folder, {name: partial(voc.read_split, lists[name]) for name in lists}, voc.read_all)
    if not (files := _annotation_files(folder, options)):
        return yolo_set(folder, options)
    if len(files) == 1 and role_of(split_name(files[0])) not in ("val", "test"):
        log.info("Reading %s.", files[0])
        return _file(files[0], options)
    splits = {split_name(file): _reader(file, options) for file in files}
    if len(splits) < len(files) or not any(map(role_of, splits)):
        raise UserError(
            f"{folder} has several annotation files: {quote_some([file.name for file in files])}.\n"
            "Give the path of the one to read."
        )
    named = dict(zip(splits, files, strict=True))
    return Source(folder, _with_split_columns(splits, named, options))


def _split_tables_of_boxes(folder: Path, options: ReadOptions) -> dict[str, Reader]:
    """The splits of a set whose XML files were copied into ``train_labels.csv`` and ``test_labels.csv``."""
    splits: dict[str, Reader] = {}
    for file in _annotation_files(folder, options):
        with suppress(UserError):
            if file.suffix.lower() in _TABLES and (table := TagTable(file, options)).boxes:
                if len(table.splits) > 1:
                    return table.splits
                splits[split_name(file)] = table.read_all
    roles = set(map(role_of, splits))
    return splits if roles & {"train", "trainval"} and roles & {"val", "test"} else {}


def _annotation_files(folder: Path, options: ReadOptions) -> list[Path]:
    """Of COCO's own files, only the instances. Proposals and predictions come in the same formats."""
    entries = [e for f in (folder, subfolder(folder, *ANNOTATION_FOLDERS)) if f for e in visible_entries(f)]
    named = [e for e in entries if e.name.lower().endswith((".json", ".csv", ".tsv", ".xml")) and e.is_file()]
    files = [Path(e) for e in named if not re.search("proposal|submission", e.name.lower())]
    files = [file for file in files if file.resolve() != options.proposals and not _is_drawn(file, options)]
    xmls = [file for file in files if file.suffix.lower() == ".xml"]
    files = [file for file in files if file.suffix.lower() != ".xml"]
    jsons = [file for file in files if file.suffix.lower() == ".json" and not is_labelme_file(file)]
    found = (
        [file for file in jsons if file.name.startswith("instances_")]
        or [file for file in jsons if "annotations" in file.name or is_coco_file(file)]
        or [file for file in files if file.suffix.lower() != ".json" and is_image_table(file)]
        or list(filter(is_cvat_file, xmls))
        or list(filter(has_annotations, jsons))
    )
    unfetched = [file for file in files if file not in found and is_lfs_pointer(file)]
    if not found and unfetched:  # else the folders' names would pass for the tags
        refuse_lfs_pointer(unfetched[0])
    siblings = [file for file in unfetched if file.suffix == found[0].suffix and role_of(split_name(file))]
    known = {role_of(split_name(file)) for file in found}
    return found + [file for file in siblings if role_of(split_name(file)) not in known]


def _is_drawn(file: Path, options: ReadOptions) -> bool:
    """Whether it belongs to ``data.boxes``. That may be the set's own folder, with its file of tags."""
    if not options.is_set_aside(file):
        return False
    if file.suffix.lower() in _TABLES:
        return is_table_of_boxes(file)
    return not is_coco_file(file) or holds(file, b'"bbox"')


def _folders(folder: Path) -> list[Path]:
    folders = [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]
    return [each for each in folders if not is_our_output(each)]


def _split_folders(root: Path, options: ReadOptions) -> Source | None:
    """``train`` is also a class of VOC's, so among folders of photos it needs annotations or a ``val``."""
    folders = _folders(root)
    parts = {folder.name.lower(): folder for folder in folders if folder.name.lower() in ROLES}
    labelled = [part for part in parts.values() if not all(is_image(e.name) for e in visible_entries(part))]
    if not labelled:
        return None
    inside = {name: _annotation_files(part, options) for name, part in parts.items()}
    if len(labelled) == 1 and not any(inside.values()):
        with_photos = [Path(entry) for entry in image_folders(visible_entries(root))]
        others = [each for each in with_photos if each.name.lower() not in parts]
        used = [each for each in with_photos if each.name.lower() in parts]
        if others and len(used) < 2:
            return None
        if len(others) > 1:
            raise UserError(
                f"{labelled[0]} could be a split, or a class as "
                f"{quote_some([each.name for each in others], 3)} are.\n"
                "If it is a split, give it as data.root. If it is a class, move "
                f"{quote_some([part.name for part in used if part not in labelled])} out of {root}."
            )
    splits: dict[str, Reader] = {name: partial(_read_part, part, options) for name, part in parts.items()}
    files = {name: own[0] for name, own in inside.items() if len(own) == 1 and not _voc(parts[name], options)}
    return Source(root, _with_split_columns(splits, files, options))


def _read_part(folder: Path, options: ReadOptions) -> Listing:
    source = find_source(folder, options)
    return (source.whole or next(iter(source.splits.values())))()


def _nested(root: Path, options: ReadOptions) -> Source | None:
    """A VOC folder one or two levels down, or any annotations in the one folder that an archive made."""
    children = _folders(root)
    for folders in (children, [folder for child in children for folder in _folders(child)]):
        found = [folder for folder in folders if _voc(folder, options)]
        if len(found) > 1:
            raise UserError(
                f"{root} holds several VOC sets: {quote_some([str(f.relative_to(root)) for f in found])}.\n"
                f"Give the path of one, such as {found[0]}. Another can be data.val_root."
            )
        if found:
            return _annotated(found[0], options)
    if len(children) == 1:
        return _annotated(children[0], options) or _split_folders(children[0], options)
    return None
