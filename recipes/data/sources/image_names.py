"""Resolve the name that a list, a table or a proposal file gives an image.

A name may have backslashes and accents in either Unicode form, may start at any folder above the image, and
may lack the suffix and the leading zeros. ``aliases`` lists these forms of a path. ``as_stored`` and
``ImageFinder`` go from a name to the file on the disk.
"""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from ...errors import UserError, quote_some
from ..tables.cells import is_image
from ..tables.spellings import fold
from .listing import files_below, visible_entries

IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "photos")
ANNOTATION_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls")

_ABSOLUTE = re.compile("/|[A-Za-z]:/")
_NUMBER = re.compile(r"[0-9]{1,30}|[0-9]{4}_[0-9]{6}")  # the second is VOC's 2008_000123
_MAX_DEPTH = 64


def normalize(name: str) -> str:
    """A path for comparing: with forward slashes and composed accents, and without ``./`` and ``../``."""
    path = unicodedata.normalize("NFC", _with_slashes(name))
    while path.startswith("../"):
        path = path[3:]
    return path


def split_suffix(path: str) -> tuple[str, str]:
    """The path without its image suffix, and the suffix."""
    dot = path.rfind(".") if is_image(path) else len(path)
    return path[:dot], path[dot:]


def unpadded(path: str) -> str:
    """The path without the leading zeros that a spreadsheet takes from a last part that is a number."""
    folder, slash, last = path.rpartition("/")
    return f"{folder}{slash}{int(last)}" if _NUMBER.fullmatch(last) else path


def endings(path: str, depths: Iterable[int] | None = None) -> Iterator[str]:
    """``a/b/c``, ``b/c`` and ``c``; or only the endings that have ``depths`` parts."""
    parts = path.split("/")
    for depth in depths or range(min(len(parts), _MAX_DEPTH), 0, -1):
        yield "/".join(parts[-depth:])


def aliases(path: str, depths: Iterable[int] | None = None) -> Iterator[str]:
    """Every name that may mean the image at ``path``, the closest first: ``a/07.jpg``, ``a/07``, … ``7``."""
    for ending in endings(path, depths):
        yield ending
        if (stem := split_suffix(ending)[0]) != ending:
            yield stem
        if (number := unpadded(stem)) != stem:
            yield number


def as_stored(folder: Path, name: str) -> str:
    """``name`` in the Unicode form that it has in ``folder``. macOS stores accents decomposed."""
    if name.isascii():
        return name
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((form for form in forms if os.access(folder / form, os.F_OK)), name)


def locate(folders: Iterable[Path], name: str) -> str | None:
    """The path of ``name`` in the first of ``folders`` that has it."""
    paths = (folder / as_stored(folder, name) for folder in folders)
    return next((os.path.normpath(path) for path in paths if os.access(path, os.F_OK)), None)


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is a folder in ``folder``, in any letter case."""
    folders = {entry.name.lower(): entry for entry in visible_entries(folder) if entry.is_dir()}
    return next((Path(folders[name.lower()]) for name in names if name.lower() in folders), None)


class NoImagesError(UserError):
    """None of the images that a file names can be found."""


class ImageFinder:
    """Finds the images of an annotation file by any of their ``aliases``, in any letter case.

    It settles on the one ``folder`` that holds most of ``names``, so that no image stands in for another.
    If none of the usual folders has any, it searches at any depth.

    Args:
        source: The annotations' file or folder.
        split: The split's name, which its images' folder may have too.
        images: ``data.images``.
        images_first: Whether to look there before looking beside the annotations.
    """

    def __init__(
        self, names: Sequence[str], source: Path, split: str, images: Path | None, images_first: bool
    ) -> None:
        self._index_of = cache(_index_folder)
        self._tree: dict[str, list[str]] | None = None
        names = [_with_slashes(name.strip()) for name in names]
        # Absolute paths come from another machine, and lose the folders that they all start with.
        self._foreign = posixpath.commonprefix(list(filter(_ABSOLUTE.match, names))).rpartition("/")[0] + "/"
        beside = source if source.is_dir() else source.parent
        top = beside.parent if beside.name.lower() in ANNOTATION_FOLDERS else beside
        searches = [(top, [beside, *_usual_folders(top, split), top.parent])]
        if images:
            searches.insert(0 if images_first else 1, (images, list(_usual_folders(images, split))))
        for root, folders in searches:
            best = self._best_folder(names, folders)
            self.folder, self._tree = (best, None) if best else (root, _index(files_below(root)))
            if any(map(self._matches, names)):
                return
        raise NoImagesError(
            f"None of the images that {source} names, such as {quote_some(names, 2)}, is in "
            f"{' or '.join(str(root) for root, _ in searches)}.\n"
            "Set data.images to the folder that these names start from."
        )

    def find(self, name: str) -> tuple[str, str | None]:
        """The image's path from ``folder``, and what is wrong if there is not exactly one."""
        found = self._matches(name := _with_slashes(name.strip()))
        if len(found) == 1:
            return found[0].removeprefix(f"{self.folder}/"), None
        if found:
            return name, f"it could be any of {quote_some(found, 3)}; give its whole path, or set data.images"
        return name, "there is no such image"

    def _best_folder(self, names: list[str], folders: list[Path]) -> Path | None:
        best, most = None, 0
        for folder in dict.fromkeys(folders):
            if most < len(names) and (count := sum(bool(self._in_folder(folder, n)) for n in names)) > most:
                best, most = folder, count
        return best

    def _matches(self, name: str) -> list[str]:
        if self._tree is None:
            return self._in_folder(self.folder, name)
        return self._tree.get(fold(name.removeprefix(self._foreign)), [])

    def _in_folder(self, folder: Path, name: str) -> list[str]:
        parent, base = posixpath.split(name)
        parent = as_stored(folder, parent)
        files = self._index_of(posixpath.join(folder, parent)).get(fold(base), [])
        exact = [file for file in files if base in (file, file.rpartition(".")[0])]
        return [posixpath.join(parent, file) for file in exact or files]


def _index(files: Iterable[str]) -> dict[str, list[str]]:
    """The images among ``files``, by each of their aliases."""
    index = defaultdict(list)
    for file in filter(is_image, files):
        for alias in aliases(fold(file)):
            index[alias].append(file)
    return index


def _index_folder(folder: str) -> dict[str, list[str]]:
    entries = visible_entries(Path(folder)) if os.path.isdir(folder) else ()  # noqa: PTH112 (never raises)
    return _index(entry.name for entry in entries)


def _usual_folders(top: Path, split: str) -> Iterator[Path]:
    images = subfolder(top, *IMAGE_FOLDERS)
    own = [subfolder(top, split, f"{split}_images"), images and subfolder(images, split)] if split else []
    return filter(None, [*own, top, images])


def _with_slashes(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))
