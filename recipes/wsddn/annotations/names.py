"""Match the names in an annotation file to photos, after a tool or a copy has changed them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from ...data.sources.image_names import (
    ANNOTATION_FOLDERS,
    IMAGE_FOLDERS,
    ImageFinder,
    NoImagesError,
    normalize,
    split_suffix,
    unpadded,
)
from ...data.sources.listing import files_below
from ...data.tables.cells import is_image
from ...data.tables.spellings import fold
from ...data.tables.split_columns import ROLES
from ...errors import quote_some

_URL = re.compile(r"[a-z][\w+-]+://|/(data|storage-data)/(upload|uploaded|local-files)/")
_PREFIX = re.compile(r"(\d+-)?[0-9a-f]{8}(-|__)(?=.)")  # Label Studio's, on each upload and each download
_ROBOFLOW = re.compile(r"_(jpe?g|png|bmp|webp)\.rf\.\w+$")
_MAX_FLATTENED = 8


def path_in(name: str) -> str:
    """The path that a URL stands for. Label Studio names its photos by URLs."""
    if _URL.match(name):
        with suppress(ValueError):
            url = urlsplit(name)
            query = parse_qs(url.query)
            path = (query.get("d") or query.get("filepath") or [unquote(url.path)])[0]
            return normalize(re.sub(r"^(/data/)?upload/\d+/", "", path))
    return normalize(name)


def _former_stems(stem: str) -> Iterator[str]:
    """The stem, and what it was before each tool added to it."""
    yield stem
    if _ROBOFLOW.search(stem):
        yield (stem := _ROBOFLOW.sub("", stem))
    while prefix := _PREFIX.match(stem):
        yield (stem := stem[prefix.end() :])


def _parts(path: str) -> tuple[list[str], str, str]:
    """The folders that tell photos apart, the stem and the suffix, all folded."""
    *folders, last = map(fold, path.split("/"))
    telling = [ROLES.get(name, name) for name in folders if name not in (*IMAGE_FOLDERS, *ANNOTATION_FOLDERS)]
    stem, suffix = split_suffix(last)
    stem, inner = split_suffix(stem)  # our copy of an a.png beside a.jpg is a.png.png
    return telling, stem, inner or suffix


def _as_uploaded(stem: str) -> str:
    """Label Studio makes ``my_cat_2`` of ``my cat (2)``, and Roboflow ``my-cat-2-``."""
    return "-".join(re.findall(r"[^\W_]+", re.sub(r"[^\w\s.-]", "", stem)))


def _spellings(path: str) -> list[list[str]]:
    """The stems that may mean the photo at ``path``, by how closely."""
    parts = [*map(fold, path.split("/")[:-1]), _parts(path)[1]]
    flattened = ["__".join(parts[-depth:]) for depth in range(2, min(len(parts), _MAX_FLATTENED) + 1)]
    loose = {unpadded(parts[-1]), *map(_as_uploaded, (parts[-1], *flattened))}
    return [parts[-1:], flattened, sorted(loose - {""})]


class PhotoIndex:
    """Finds photos by a path from any folder, a bare name, a stem, ``cats__001.jpg``, or a tool's name."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._parts = [_parts(path) for path in paths]
        self._folders = {folders[-1] for folders, _, _ in self._parts if folders}
        self._stems: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
        for index, path in enumerate(paths):
            for table, stems in zip(self._stems, _spellings(path), strict=True):
                for stem in stems:
                    table[stem].append(index)

    def find(self, name: str, start: Path | None = None) -> list[int]:
        """The photos that fit equally well. ``start`` is the folder that ``name`` starts from."""
        folders, written, suffix = _parts(posixpath.join(start or "", path_in(name)))
        exact, flattened, loose = self._stems
        stems = list(_former_stems(written))
        tries = [(table, stem) for stem in stems for table in (exact, flattened)]
        for table, stem in (*tries, *((loose, _as_uploaded(stem)) for stem in stems)):
            found = table.get(stem, [])
            if folders and folders[-1] in self._folders and table is not flattened:
                found = [i for i in found if folders[-1] in self._parts[i][0]]  # dog/1 is never cat/1
            if found:
                fits = {i: self._fit(i, folders, suffix) for i in found}
                best = max(fits.values())
                return [i for i in found if fits[i] == best]
        return []

    def _fit(self, index: int, folders: list[str], suffix: str) -> tuple[int, bool]:
        own, _, own_suffix = self._parts[index]
        shared = takewhile(bool, map(str.__eq__, reversed(own), reversed(folders)))
        return sum(shared), own_suffix == suffix


def _is_changed(name: str) -> bool:
    stem = _parts(path_in(name))[1]
    return bool(_URL.match(name) or _PREFIX.match(stem) or _ROBOFLOW.search(stem))


class PhotoFinder:
    """An ``ImageFinder`` that also finds the photos whose names a tool has changed."""

    def __init__(
        self, names: Sequence[str], source: Path, split: str, images: Path | None, images_first: bool
    ) -> None:
        self._below: Callable[[Path], tuple[list[str], PhotoIndex]] = cache(_index_below)
        self._finder: ImageFinder | None = None
        try:
            self._finder = ImageFinder(names, source, split, images, images_first)
            self.folder = self._finder.folder
        except NoImagesError:
            beside = source if source.is_dir() else source.parent
            top = beside.parent if beside.name.lower() in ANNOTATION_FOLDERS else beside
            for folder in filter(None, (images, top) if images_first else (top, images)):
                self.folder = folder
                if any(map(self._originals, names)):
                    return
            raise

    def find(self, name: str) -> tuple[str, str | None]:
        """The photo's path from ``folder``, and what is wrong if there is not exactly one."""
        found = self._finder.find(name) if self._finder else (path_in(name), "there is no such image")
        if not (originals := found[1] and self._originals(name)):
            return found
        if len(originals) == 1:
            return originals[0], None
        return found[0], f"it could be any of {quote_some(originals, 3)}; give each a name of its own"

    def _originals(self, name: str) -> list[str]:
        if not (_is_changed(name) or "__" in name):
            return []
        files, index = self._below(self.folder)
        return [files[i] for i in index.find(name)]


def _index_below(folder: Path) -> tuple[list[str], PhotoIndex]:
    files = list(filter(is_image, files_below(folder)))
    return files, PhotoIndex([f"{folder}/{file}" for file in files])


class AsWritten:
    """Takes a ``PhotoFinder``'s place where the photos are not expected beside the annotations."""

    def __init__(self, source: Path) -> None:
        self.folder = source if source.is_dir() else source.parent

    def find(self, name: str) -> tuple[str, str | None]:
        return name, None
