"""Build a ``Photo`` from each entry, by reading its image's header."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ...data.images.decode import UnreadableImageError, upright_size
from ...data.loading.parallel import map_images
from ...data.loading.unreadable import UnreadableTally
from ..photos import Photo
from .boxes import truth_of
from .entries import Entry, Listing, Problems


class PhotoBuilder:
    """Builds photos, and skips missing and unreadable images, up to 1% of ``total``.

    Attributes:
        skipped: Their paths.
    """

    def __init__(self, total: int, labels: dict[str, int], group_by: str | None, problems: Problems) -> None:
        self.labels, self.group_by, self.problems = labels, group_by, problems
        self.skipped: list[str] = []
        self._tally = UnreadableTally(total)

    def photos(self, entries: Sequence[Entry], split: Listing) -> list[Photo]:
        """The readable entries. If their ``split`` has boxes, an empty photo is known to have none."""
        photos, has_boxes = [], any(entry.has_boxes for entry in split.entries)
        # Closed before an error is printed.
        with closing(map_images(_read_size, entries, 0, "Opening photos")) as sizes:
            for entry, size in zip(entries, sizes, strict=True):
                path = Path(os.path.normpath(entry.path))
                if isinstance(size, UnreadableImageError):
                    self._skip(str(path), f"{size} (see {entry.place})")
                    continue
                tags = tuple(sorted({self.labels[tag] for tag in entry.tags}))
                truth = truth_of(entry, size, self.labels, self.problems) if has_boxes else None
                photos.append(
                    Photo(path, entry.name, entry.id, size, tags, truth, entry.group(self.group_by))
                )
        return photos

    def _skip(self, path: str, reason: str) -> None:
        self.skipped.append(path)
        self.problems.found.append(f"{path}: {reason}. Restore the image, or remove it from the set.")
        if not self.problems.only_collects:
            self._tally.add({path: reason})


def _read_size(entry: Entry) -> tuple[int, int]:
    if entry.not_found:
        raise UnreadableImageError(entry.not_found)
    return upright_size(os.path.normpath(entry.path))
