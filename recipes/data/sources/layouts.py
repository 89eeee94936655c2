"""Find labelled images in any layout: a folder a class, train and test folders, a list, or RecordIO."""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fulgurite.data.images.formats import IMAGE_SUFFIXES
from fulgurite.data.lfs import is_lfs_pointer
from fulgurite.data.recordio.frames import MAGIC_BYTES
from fulgurite.data.recordio.paths import is_rec

from ...errors import UserError
from .files import ImageFiles
from .label_list import LIST_ROW, file_and_split, listed_images, splits_of_list
from .listing import image_folders, report_left_out, visible_entries, walk
from .outputs import is_our_output
from .recordio import open_records
from .reid_names import named_by_identity

log = logging.getLogger(__name__)

TRAIN_FOLDERS = ("train", "training")
VALIDATION_FOLDERS = ("val", "valid", "validation", "test", "testing")
_SPLIT_FOLDERS = (*TRAIN_FOLDERS, *VALIDATION_FOLDERS)
_PART_OF_A_SET = re.compile(  # what lies beside train/ when that is a split
    r"(.*[-_. ])?(train(ing|val)?|val(id|idation)?|test(ing)?|dev|eval(uation)?|hold_?out|query|gallery|probe"
    r"|unlabell?ed|unsorted|unsup|extra|pred(ict|ictions?)?|samples?|annotations?|labels|masks|raw|backup"
    r"|outputs?|results|runs)([-_. \d].*|set)?",
    re.IGNORECASE,
)
_LABELLED_SETS = ("data.root", "data.val_root", "data.query", "data.gallery")
_MAX_COMPARED = 20
_FEW = 4  # up to this many folders of folders beside train/ may be other sets
_SEARCH_FOLDERS = re.compile(r"(image_)?(query|gallery|train|test)|bounding_box_\w+|gt_\w+", re.IGNORECASE)


def existing_path(value: str, key: str) -> Path:
    """The absolute path that the config key ``key`` names, which may be a part such as ``list.csv#train``."""
    path = Path(os.path.normpath(Path(str(value)).expanduser().absolute()))
    if not os.access(file_and_split(path)[0] if key in _LABELLED_SETS else path, os.R_OK):
        spelt_out = "" if str(path) == str(value) else f": {path}"
        raise UserError(f"{key}={value}{spelt_out} does not exist, or cannot be read. Check the path.")
    return path


def find_splits(root: Path) -> tuple[Path | None, Path | None]:
    """Find the training and validation parts of ``root``: folders, ``.rec`` files, rows, or all of it."""
    if not root.is_dir():
        return (root, None) if is_rec(root.name) else splits_of_list(root)
    entries = visible_entries(root)
    named = (Path(entry) for entry in entries if entry.name.lower() in _SPLIT_FOLDERS and entry.is_dir())
    folders = {folder.name.lower(): folder for folder in named if not is_our_output(folder)}
    train, validation = (
        next((folders[name] for name in names if name in folders), None)
        for names in (TRAIN_FOLDERS, VALIDATION_FOLDERS)
    )
    recs = _recs_among(entries)
    if unread := [rec for rec in _real_recs(entries) if rec not in recs]:
        log.warning("Reading the folders in %s. For its records instead, give the path %s.", root, unread[0])
    train_rec, validation_rec = (_rec_named(recs, names) for names in (TRAIN_FOLDERS, VALIDATION_FOLDERS))
    if recs and (train_rec or not _is_split(train)):
        train_rec = train_rec or _only_rec([rec for rec in recs if rec != validation_rec] or recs)
        if validation_rec in (None, train_rec):
            return train_rec, validation if _is_split(validation) else None
        return train_rec, validation_rec
    splits = [part for part in (train, validation) if part and _is_split(part)]
    if splits and ((train and validation) or not _is_a_class(splits[0], entries)):
        if other := next(image_folders(e for e in entries if e.name.lower() not in _SPLIT_FOLDERS), None):
            used = " and ".join(f"{part.name}/" for part in (train, validation) if part)
            log.info("Reading only %s in %s, and not its other folders, such as %s/.", used, root, other.name)
        return train, validation or validation_rec
    return root, None


def find_parts(root: Path | None, val_root: Path | None) -> tuple[Path | None, Path | None]:
    """As ``find_splits``, with ``val_root`` for validation. It may lie among the classes of ``root``."""
    if root and val_root and folder_inside(root, val_root) == f"{val_root.name}/":
        others = image_folders(entry for entry in visible_entries(root) if entry.name != val_root.name)
        has_train = any(entry.name.lower() in TRAIN_FOLDERS for entry in visible_entries(root))
        if not (has_train or find_rec(root)) and any(others):
            return root, val_root
    train, val = find_splits(root) if root else (None, None)
    return train, val_root or val


def folder_inside(root: Path, folder: Path | None) -> str | None:
    """The relative path of ``folder``, with a final slash, if it lies below ``root``."""
    if folder is None or not folder.is_dir():
        return None
    for outer, inner in ((root, folder), (root.resolve(), folder.resolve())):
        if outer in inner.parents:
            return f"{inner.relative_to(outer).as_posix()}/"
    return None


def training_images(source: Path, val_source: Path | None, known: Sequence[str] = ()) -> ImageFiles:
    """As ``find_images``, of two or more classes. A validation folder in ``source`` is none of them."""
    files = find_images(source, known)
    if (inside := folder_inside(source, val_source)) and not find_rec(source):
        is_outside = [not files.name(index).startswith(inside) for index in range(len(files))]
        files = files.select(np.array(is_outside, bool))
    return require_classes(files, source)


def _is_split(folder: Path | None) -> bool:
    """Whether a folder holds class folders or a .rec. A class may be called Val, but holds images."""
    entries = visible_entries(folder) if folder else []
    return any(image_folders(entries)) or bool(_recs_among(entries))


def _is_a_class(folder: Path, beside: list[os.DirEntry[str]]) -> bool:
    """Whether a lone ``train/`` or ``test/`` with subfolders is one class among those ``beside`` it."""
    candidates = (entry for entry in beside if not _PART_OF_A_SET.fullmatch(entry.name))
    others = list(itertools.islice(image_folders(candidates), _MAX_COMPARED))
    inside = visible_entries(folder)
    subfolders = {entry.name for entry in inside if entry.is_dir()}
    if not others or _recs_among(inside) or any(other.name in subfolders for other in others):
        return False
    loose = sum(entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in inside)
    are_nested = all(any(image_folders(visible_entries(Path(other)))) for other in others)
    if folder.name.lower() in TRAIN_FOLDERS:
        is_alike = are_nested and len(others) > 1 and (len(others) > _FEW or len(subfolders) <= 2 * _FEW)
        is_class = is_alike or len(subfolders) <= len(others)
    else:
        is_class = len(subfolders) == 1
    if is_class or loose >= len(subfolders):
        log.info("Taking %s as one class, like %s/ beside it.", folder, others[0].name)
        return True
    if are_nested and folder.name.lower() in VALIDATION_FOLDERS:
        return False
    raise UserError(
        f"{folder} could be a split that holds classes, or one class like {others[0].name}/ beside it.\n"
        f"If it is a split, give its own path. If it is a class, rename it, as to {folder.name}s."
    )


def _recs_among(entries: list[os.DirEntry[str]]) -> list[Path]:
    """The ``.rec`` files to read. A train folder, or two class folders, with images go before them."""
    if not (recs := _real_recs(entries)):
        return []
    folders = [entry for entry in entries if entry.is_dir() and entry.name.lower() not in VALIDATION_FOLDERS]
    for count, folder in enumerate(image_folders(folders), start=1):
        if folder.name.lower() in TRAIN_FOLDERS:
            return [rec for rec in recs if rec.stem.lower() in VALIDATION_FOLDERS]
        if count == 2:
            return []
    return recs


def _real_recs(entries: list[os.DirEntry[str]]) -> list[Path]:
    """The ``.rec`` files that are RecordIO. Beside folders, another program's is a stray file."""
    recs = [Path(entry) for entry in entries if is_rec(entry.name) and not entry.is_dir()]
    if recs and any(entry.is_dir() for entry in entries):
        return [rec for rec in recs if rec.stem.lower() in _SPLIT_FOLDERS or _starts_with_magic(rec)]
    return recs


def _starts_with_magic(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC_BYTES)) == MAGIC_BYTES or is_lfs_pointer(path)
    return False


def _rec_named(recs: list[Path], names: tuple[str, ...]) -> Path | None:
    """``train.rec``, or else ``faces_train.rec``, as im2rec names the parts of a set."""
    for pattern in (*names, *(f".*[-_. ]{name}" for name in names)):
        if found := [rec for rec in recs if re.fullmatch(pattern, rec.stem.lower())]:
            return _only_rec(found)
    return None


def _only_rec(recs: list[Path]) -> Path:
    if len(recs) > 1:
        raise UserError(
            f"{recs[0].parent} holds several RecordIO files, such as {recs[0].name} and {recs[1].name}.\n"
            f"Give the path of the one to read, such as {recs[0]}."
        )
    return recs[0]


def find_rec(source: Path) -> Path | None:
    """``source`` if it is a ``.rec``, or the one in it: of several, that for training."""
    if not source.is_dir():
        return source if is_rec(source.name) else None
    return _training_rec(visible_entries(source))


def _training_rec(entries: list[os.DirEntry[str]]) -> Path | None:
    recs = _recs_among(entries)
    return (_rec_named(recs, TRAIN_FOLDERS) or _only_rec(recs)) if recs else None


def find_images(source: Path, known: Sequence[str] = ()) -> ImageFiles:
    """Index a folder that holds a folder a class, a ``.rec`` or its folder, or ``path label`` lines.

    A list's spellings of one label become one class, but ``known`` classes, such as a model's, stay apart.
    """
    if not source.is_dir():
        return open_records(source) if is_rec(source.name) else listed_images(source, known)
    left_out: Counter[str] = Counter()
    entries = visible_entries(source, left_out)
    if rec := _training_rec(entries):
        return open_records(rec)
    is_flat = not any(image_folders(entries))
    files = named_by_identity(source, (entry.name for entry in entries)) if is_flat else None
    if files is None:
        files = ImageFiles(source, _scan_class_folders(source, entries, left_out))
    if len(files):
        report_left_out(source, left_out)
    return files


def require_classes(files: ImageFiles, source: Path) -> ImageFiles:
    """Refuse a set with nothing to tell apart, which mostly means a path one level too high or too low."""
    if len(files.class_names) >= 2:
        if source.is_dir() and all(name.lower() in _SPLIT_FOLDERS for name in files.class_names):
            first = source / files.class_names[0]
            raise UserError(
                f"The images in {' and '.join(files.class_names)} of {source} have no labels.\n"
                f"Put them in a folder a class, such as {first / 'alice' / '001.jpg'}, "
                "or set data.root to a text list of 'path label' lines."
            )
        is_search = any("query" in name.lower() for name in files.class_names[:9])
        if source.is_dir() and is_search and all(map(_SEARCH_FOLDERS.fullmatch, files.class_names)):
            raise UserError(
                f"The folders of {source} are not classes: {', '.join(files.class_names)}.\n"
                "Give the training one as data.root, and the others as data.query and data.gallery."
            )
        return files
    found = f"only one class ({files.class_names[0]})" if files.class_names else "no labelled images"
    cure = LIST_ROW
    if find_rec(source):
        cure = "Write it again, with each image's class as its first label."
    elif source.is_dir() and (below := next(source.glob("*/*.rec"), None)):
        cure = f"Did you mean {below.parent}?"
    elif any(source.glob("meta/*_tid_mid.txt")):
        cure = f"For the IJB protocol, write data.ijb={source}."
    elif source.is_dir():
        cure = f"It needs a folder for each of two or more, such as {source / 'alice' / '001.jpg'}."
        if len(files) and files.name(0).count("/") > 1:
            cure += f" Did you mean {source / files.class_names[0]}?"
    raise UserError(f"{source} holds {found}.\n{cure}")


def _scan_class_folders(
    root: Path, entries: list[os.DirEntry[str]], left_out: Counter[str]
) -> Iterator[tuple[str, str]]:
    folders = [entry for entry in entries if entry.is_dir()]
    for folder in tqdm(folders, desc=f"Listing {root.name}", unit="folder", delay=1, leave=False):
        for name in walk(Path(folder), folder.name, above=(root,), left_out=left_out):
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield name, folder.name
            else:
                left_out[Path(name).suffix.lower() or "without a suffix"] += 1
    left_out.update("in no class's folder" for e in entries if e.name.lower().endswith(IMAGE_SUFFIXES))
