"""From the names that annotations give their photos to files."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import UserError
from ...wsddn.annotations.entries import Reading, plain, some
from ..images.decode import IMAGE_SUFFIXES
from .layouts import files_below, visible_entries

IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "photos")
ANNOTATION_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls")
_ABSOLUTE = re.compile("/|[A-Za-z]:/")


class NoImagesError(UserError):
    """None of the photos that a file names can be found."""


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is a folder in ``folder``, in any letter case."""
    folders = {entry.name.lower(): entry for entry in visible_entries(folder) if entry.is_dir()}
    return next((Path(folders[name.lower()]) for name in names if name.lower() in folders), None)


class ImageFinder:
    """Settles on the one folder that holds most of ``names``, so that no photo stands in for another.

    If none of the usual folders has any, photos are known by the ends of their paths, at any depth.

    Args:
        names: As the annotations spell them.
        source: The annotations' file or folder.
        split: The split's name, which its images' folder may have too.
    """

    def __init__(self, names: Sequence[str], source: Path, split: str, reading: Reading) -> None:
        self._indexes: dict[str, dict[str, list[str]]] = {}
        self._by_ending: dict[str, list[str]] | None = None
        names = [_with_slashes(name) for name in names]
        beside = source if source.is_dir() else source.parent
        top = beside.parent if beside.name.lower() in ANNOTATION_FOLDERS else beside
        searches = [(top, [beside, *_usual_folders(top, split), top.parent])]
        if reading.images:
            given = (reading.images, list(_usual_folders(reading.images, split)))
            searches.insert(0 if reading.images_first else 1, given)
        if not any(self._settle(names, folders) or self._search(names, root) for root, folders in searches):
            raise NoImagesError(
                f"None of the images that {source} names, such as {some(names, 2)}, is in "
                f"{' or '.join(str(root) for root, _ in searches)}.\n"
                "Set data.images to the folder that these names start from."
            )

    def find(self, name: str) -> tuple[str, str | None]:
        """The photo's path from ``folder``, and what is wrong if there is not exactly one."""
        name = _with_slashes(name)
        found = self._matches(name)
        if len(found) == 1:
            inside = f"{self.folder}/"
            return found[0].removeprefix(inside), None
        if found:
            return name, f"it could be any of {some(found, 3)}; give its whole path, or set data.images"
        return name, "there is no such image"

    def _settle(self, names: list[str], folders: list[Path]) -> bool:
        self._by_ending = None
        counts = {}
        for folder in dict.fromkeys(folders):
            self.folder = folder  # where _matches looks
            counts[self.folder] = sum(bool(self._matches(name)) for name in names)
            if counts[self.folder] == len(names):
                return True
        self.folder = max(counts, key=counts.__getitem__)
        return counts[self.folder] > 0

    def _search(self, names: list[str], root: Path) -> bool:
        """Absolute paths come from another machine, and lose the folders that they all start with."""
        absolute = [name for name in names if _ABSOLUTE.match(name)]
        self._foreign = posixpath.commonprefix(absolute).rpartition("/")[0] + "/"
        self.folder, self._by_ending = root, defaultdict(list)
        for file in filter(is_image, files_below(root)):
            parts = plain(file).split("/")
            for start in range(len(parts)):
                for spelling in _spellings(parts[-1]):
                    self._by_ending["/".join([*parts[start:-1], spelling])].append(file)
        return any(map(self._matches, names))

    def _matches(self, name: str) -> list[str]:
        if self._by_ending is not None:
            return self._by_ending.get(plain(name.removeprefix(self._foreign)), [])
        parent, base = posixpath.split(name)
        # macOS writes the accents in a folder's name apart from their letters; editors write them joined.
        parents = dict.fromkeys([parent, *(unicodedata.normalize(form, parent) for form in ("NFD", "NFC"))])
        for parent in parents:
            if files := self._index(posixpath.join(self.folder, parent)).get(plain(base), []):
                break
        exact = [file for file in files if base in (file, file.rpartition(".")[0])]
        return [posixpath.join(parent, file) for file in exact or files]

    def _index(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._indexes:
            index = self._indexes[folder] = defaultdict(list)
            for entry in visible_entries(Path(folder)) if os.path.isdir(folder) else ():  # noqa: PTH112 (never raises)
                for spelling in _spellings(plain(entry.name)) if is_image(entry.name) else ():
                    index[spelling].append(entry.name)
        return self._indexes[folder]


def _usual_folders(top: Path, split: str) -> Iterator[Path]:
    images = subfolder(top, *IMAGE_FOLDERS)
    own = [subfolder(top, split, f"{split}_images"), images and subfolder(images, split)] if split else []
    return filter(None, [*own, top, images])


def _spellings(file: str) -> set[str]:
    """With and without the suffix, and without the leading zeros that a spreadsheet takes from a number."""
    stem = file.rpartition(".")[0]
    return {file, stem, str(int(stem)) if stem.isdecimal() else stem}


def _with_slashes(name: str) -> str:
    return posixpath.normpath(name.strip().replace("\\", "/"))
