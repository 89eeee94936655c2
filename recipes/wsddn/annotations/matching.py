"""Find which of a set's photos an annotation means, where it was made apart from them."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from ...data.sources.image_names import ANNOTATION_FOLDERS, split_suffix
from ...data.sources.listing import visible_entries
from ...data.tables.cells import is_image
from ...errors import UserError
from .entries import Entry
from .names import PhotoIndex, path_in


class Matcher:
    """Goes by the photo that lies with the annotation, if ``photos`` has it or a copy, or by name."""

    def __init__(self, photos: Sequence[Entry]) -> None:
        self.photos = [photo for photo in photos if not photo.not_found]
        self._paths = [os.path.normpath(photo.path) for photo in self.photos]
        self._index = PhotoIndex(self._paths)
        self._images_in = cache(_images_by_stem)

    def match(self, entry: Entry) -> list[Entry]:
        """The photos that fit equally well."""
        named: list[int] = []
        for name in entry.names:
            if len(named) != 1 and (found := self._index.find(name, entry.folder)):
                named = [i for i in found if i in named] or named or found
        if (own := self.photo_with(entry)) and (copies := self.copies_of(own)):
            same = [i for i in copies if Path(self._paths[i]).samefile(own)]
            named = same or [i for i in copies if i in named] or copies
            named = named[:1] if len({self._paths[i] for i in named}) > 1 else named  # they are all alike
        return [self.photos[i] for i in named]

    def photo_with(self, entry: Entry) -> Path | None:
        """The image of that name beside the annotation, or in the ``images/`` that goes with its folder."""
        name = path_in(entry.name)
        path = entry.folder / name
        mirrored = [
            Path(*path.parts[:i], images, *path.parts[i + 1 :])
            for i, part in enumerate(path.parts[:-1])
            if part.lower() in ANNOTATION_FOLDERS
            for images in ("images", "JPEGImages")
        ]
        for place in (path, *reversed(mirrored), entry.folder / "images" / name):
            found = self._images_in(place.parent).get(split_suffix(place.name)[0], [])
            if len(found := [file for file in found if file == place] or found) == 1:
                return found[0]
        return None

    def copies_of(self, file: Path) -> list[int]:
        """The indices of the photos that have the same bytes."""
        with suppress(OSError):
            alike = self._by_size.get(file.stat().st_size, [])
            return [i for i in alike if filecmp.cmp(file, self._paths[i], shallow=False)]
        return []

    @cached_property
    def _by_size(self) -> dict[int, list[int]]:
        sizes = defaultdict(list)
        for index, path in enumerate(self._paths):
            with suppress(OSError):
                sizes[Path(path).stat().st_size].append(index)
        return sizes


def _images_by_stem(folder: Path) -> dict[str, list[Path]]:
    images = defaultdict(list)
    with suppress(UserError, ValueError):
        for entry in visible_entries(folder):
            if is_image(entry.name):
                images[split_suffix(entry.name)[0]].append(Path(entry))
    return images
