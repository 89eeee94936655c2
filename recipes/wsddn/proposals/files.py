"""Find and read proposal files: those that ``data.proposals`` names, or those near the data."""

import contextlib
import re
from pathlib import Path

from ...data.sources.layouts import TRAIN_FOLDERS, VALIDATION_FOLDERS
from ...data.sources.listing import files_below, visible_entries
from ...errors import UserError
from .coco import read_coco
from .detectron import read_detectron
from .entries import Entry, reading
from .matlab import read_mat_files
from .npz import read_npz

_MAX_GIB = {".mat": 16, ".json": 2}
_READERS = {".npz": read_npz, ".pkl": read_detectron, ".pickle": read_detectron, ".json": read_coco}
_BINARY_SUFFIXES = (".npz", ".mat", ".pkl", ".pickle")  # unlike .json, never annotations
_FORMATS = ".npz, .mat, .pkl or COCO .json"
_METHOD = r"proposals?|selective.?search|edge.?boxes|(?<![a-z])mcg(?![a-z])"
_FOLDER_NAME = rf"(.*[-_ ])?({_METHOD})(.?data)?|mcg-.*"


def read_entries(path: Path, *, json: bool = True) -> list[Entry]:
    """The images of a file, or of all proposal files below a folder.

    JSON beside files of another format is left alone: it is likelier to be annotations or metrics.
    """
    folder, files = path.parent, [path]
    if path.is_dir():
        folder, files = path, [path / name for name in files_below(path)]
    chosen = [file for file in files if file.suffix.lower() in _BINARY_SUFFIXES]
    if json and not chosen:
        chosen = [file for file in files if file.suffix.lower() == ".json"]
    if not chosen:
        raise UserError(
            f"{path} holds no proposals.\nSet data.proposals to a {_FORMATS} file, or their folder."
        )
    entries: list[Entry] = []
    matlab = [file for file in chosen if file.suffix.lower() == ".mat"]
    for file in chosen:
        suffix = file.suffix.lower()
        with reading(file):
            if suffix in _MAX_GIB and file.stat().st_size > _MAX_GIB[suffix] * 2**30:
                raise ValueError(f"it is larger than {_MAX_GIB[suffix]} GiB; a folder may hold it in parts")
            if suffix in _READERS:
                entries += _READERS[suffix](file)
    return entries + (read_mat_files(matlab, folder) if matlab else [])


def candidates(near: Path) -> list[Path]:
    """Files and folders whose names say that they hold proposals: first those in ``near``, then beside it.

    One that is named after a neighbouring folder belongs to that, however well its ids would fit.
    """
    found: list[Path] = []
    for folder in dict.fromkeys((near, near.parent)):
        with contextlib.suppress(UserError):  # the folder above may be closed to this user
            paths = [Path(entry) for entry in visible_entries(folder)]
            named = [path for path in paths if _is_named_so(path) and path != near]
            if folder != near:
                others = [path.name for path in paths if path not in named and path.is_dir()]
                others = [name for name in others if name.lower() not in TRAIN_FOLDERS + VALIDATION_FOLDERS]
                named = [
                    path
                    for path in named
                    if _mentions(path, near.name) or not any(_mentions(path, other) for other in others)
                ]
            found += named
    return found


def _is_named_so(path: Path) -> bool:
    if path.suffix.lower() in _BINARY_SUFFIXES:
        return bool(re.search(_METHOD, path.name, re.IGNORECASE))
    return bool(re.fullmatch(_FOLDER_NAME, path.name, re.IGNORECASE)) and path.is_dir()


def _mentions(path: Path, name: str) -> bool:
    rest = re.sub(rf"({_METHOD})(.?data)?", "", path.stem, flags=re.IGNORECASE)
    return bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", rest, re.IGNORECASE))
