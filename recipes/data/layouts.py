"""The ways users lay out labelled images: a folder a class, train and test folders, a list, or RecordIO."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from ..errors import UserError
from ..run.folder import CONFIG, HISTORY
from .decode import IMAGE_SUFFIXES
from .files import ImageFiles
from .label_list import LIST_ROW, read_label_list
from .recordio.frames import MAGIC_BYTES
from .recordio.opening import is_rec, open_records
from .reid_names import named_by_identity

log = logging.getLogger(__name__)

TRAIN_FOLDERS = ("train", "training")
VALIDATION_FOLDERS = ("val", "valid", "validation", "test", "testing")
_SPLIT_FOLDERS = (*TRAIN_FOLDERS, *VALIDATION_FOLDERS)
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}
_SEARCH_FOLDERS = re.compile(r"(image_)?(query|gallery|train|test)|bounding_box_\w+|gt_\w+", re.IGNORECASE)


def existing_path(value: str, key: str) -> Path:
    """The absolute path that the config key ``key`` names."""
    path = Path(os.path.normpath(Path(str(value)).expanduser().absolute()))
    if not os.access(path, os.R_OK):
        spelt_out = "" if str(path) == str(value) else f": {path}"
        raise UserError(f"{key}={value}{spelt_out} does not exist, or cannot be read. Check the path.")
    return path


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """What ``folder`` holds, sorted, less what operating systems and editors leave there."""
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_NAMES]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    return sorted(visible, key=lambda entry: entry.name)


def is_our_output(folder: Path, entries: list[os.DirEntry[str]]) -> bool:
    """Whether one of our commands wrote this folder. After ``data.root=.``, ``outputs/`` lies in the data."""
    is_run = {CONFIG, HISTORY} <= {entry.name for entry in entries}
    is_stamped = bool(re.search(r"-(preview|predict|check)-\d{8}-\d{6}", folder.name))
    return is_run or is_stamped or is_prediction(folder)


def is_prediction(path: Path) -> bool:
    """Whether ``predict`` wrote this file or folder. Its ``output_dir`` may be the data's own."""
    files = ("detections.json", "detections.csv")
    return path.name in (*files, "drawn") and all(path.with_name(name).is_file() for name in files)


def find_splits(root: Path) -> tuple[Path | None, Path | None]:
    """The training and the validation part of ``root``: folders or ``.rec`` files, or else all of it."""
    if not root.is_dir():
        return root, None
    entries = visible_entries(root)
    folders = {entry.name.lower(): Path(entry) for entry in entries if entry.is_dir()}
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
    if _is_split(train) or _is_split(validation):
        if others := [path.name for name, path in folders.items() if name not in _SPLIT_FOLDERS]:
            used = " and ".join(f"{part.name}/" for part in (train, validation) if part)
            log.info("Reading only %s in %s, and not its other folders, such as %s/.", used, root, others[0])
        return train, validation or validation_rec
    return root, None


def _is_split(folder: Path | None) -> bool:
    """A class may be called Val, or train. It holds images, where a split holds folders or a .rec."""
    entries = visible_entries(folder) if folder else []
    return any(entry.is_dir() for entry in entries) or bool(_recs_among(entries))


def _recs_among(entries: list[os.DirEntry[str]]) -> list[Path]:
    """A train folder, or two class folders, that hold images go before a training ``.rec``."""
    if not (recs := _real_recs(entries)):
        return []
    folders = [entry for entry in entries if entry.is_dir() and entry.name.lower() not in VALIDATION_FOLDERS]
    for count, folder in enumerate(filter(_holds_images, folders), start=1):
        if folder.name.lower() in TRAIN_FOLDERS:
            return [rec for rec in recs if rec.stem.lower() in VALIDATION_FOLDERS]
        if count == 2:
            return []
    return recs


def _holds_images(folder: os.DirEntry[str]) -> bool:
    names = _walk(Path(folder), "", above=(Path(folder).parent,)) if os.access(folder, os.R_OK) else ()
    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in names)


def _real_recs(entries: list[os.DirEntry[str]]) -> list[Path]:
    """Beside folders, which may be the classes, another program's ``.rec`` is a stray file."""
    recs = [Path(entry) for entry in entries if is_rec(entry.name) and not entry.is_dir()]
    if recs and any(entry.is_dir() for entry in entries):
        return [rec for rec in recs if rec.stem.lower() in _SPLIT_FOLDERS or _starts_with_magic(rec)]
    return recs


def _starts_with_magic(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC_BYTES)) == MAGIC_BYTES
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


def find_images(source: Path) -> ImageFiles:
    """Index a folder that holds a folder a class, a ``.rec`` or its folder, or ``path label`` lines."""
    if not source.is_dir():
        return (
            open_records(source)
            if is_rec(source.name)
            else ImageFiles(source.parent, read_label_list(source))
        )
    entries = visible_entries(source)
    if rec := _training_rec(entries):
        return open_records(rec)
    is_flat = not any(entry.is_dir() for entry in entries)
    named = named_by_identity(source, (entry.name for entry in entries)) if is_flat else None
    return ImageFiles(source, _scan_class_folders(source, entries)) if named is None else named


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


def _scan_class_folders(root: Path, entries: list[os.DirEntry[str]]) -> Iterator[tuple[str, str]]:
    ignored: Counter[str] = Counter()
    folders = [entry for entry in entries if entry.is_dir()]
    for folder in tqdm(folders, desc=f"Listing {root.name}", unit="folder", delay=1, leave=False):
        for name in _walk(Path(folder), folder.name, above=(root,)):
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield name, folder.name
            else:
                ignored[Path(name).suffix.lower() or "without a suffix"] += 1
    ignored.update("in no class's folder" for e in entries if e.name.lower().endswith(IMAGE_SUFFIXES))
    if ignored and folders:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in ignored.most_common(5))
        log.info("Files left out of %s: %s.", root, counts)


def files_below(folder: Path) -> list[str]:
    """The visible files at any depth, sorted, named from ``folder`` with forward slashes."""
    return [name[1:] for name in _walk(folder, "", above=())]


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Names of the files below ``folder``. Links are followed, unless they lead back to a folder above."""
    if folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in above):
        return
    entries = visible_entries(folder)
    if is_our_output(folder, entries):
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}/{entry.name}", (*above, folder))
        else:
            yield f"{prefix}/{entry.name}"
