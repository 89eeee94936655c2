"""What an annotation file says, whatever its format, before any image is opened."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...data.loading.unreadable import UnreadableTally
from ...data.tables.spellings import fold
from ...errors import UserError
from .names import AsWritten, PhotoFinder

log = logging.getLogger(__name__)

Box = tuple[float, float, float, float]
NOT_A_BOX: Box = (float("nan"),) * 4
_LOGGED_OF_A_KIND = 3


@dataclass(frozen=True, slots=True)
class Annotation:
    """A tag or an object. Its box is 0-based x1, y1, x2, y2, or ``NOT_A_BOX`` if that was not legible.

    ``place`` is the file and the line or element, where the entry's own place does not lead to it.
    """

    name: str
    box: Box | None = None
    difficult: bool = False
    crowd: bool = False
    place: str = field(default="", compare=False)


@dataclass(slots=True, eq=False)
class Entry:
    """One photo as it is annotated.

    Attributes:
        name: Its path from ``folder``.
        place: The file and the line or element that names it, for messages.
        size: The height and width that the annotation states.
        fields: What else is said of it, for ``data.group_by``.
        not_found: Why no file was found for it.
        is_normalized: Whether its boxes run from 0 to 1, and are not in pixels.
        split: The split that a column or key of its file puts it in.
        other_names: What the photo may be called, if none is called ``name``.
    """

    folder: Path
    name: str
    id: int | str
    place: str
    annotations: list[Annotation]
    size: tuple[float, float] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    not_found: str | None = None
    is_normalized: bool = False
    split: str = ""
    other_names: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [self.name, *self.other_names]

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def tags(self) -> list[str]:
        """Each annotation's class, as it is written."""
        return [annotation.name for annotation in self.annotations]

    @property
    def has_boxes(self) -> bool:
        return any(annotation.box for annotation in self.annotations)

    def group(self, group_by: str | None) -> str | None:
        """Its value of the field that ``data.group_by`` names."""
        if group_by is None:
            return None
        if fold(group_by) == "folder":
            return self.path.parent.name
        value = next((value for key, value in self.fields.items() if fold(key) == fold(group_by)), None)
        return None if value in (None, "") else str(value)


@dataclass
class Listing:
    """A split's entries, and the classes that its file declares, with their ids if they have any.

    With ``of_folders`` the tags are folders' names, and so distinct however alike they are spelt.
    ``whole_file`` has the entries of all splits, where a column or key of one file parts them.
    ``class_numbers`` names YOLO's numbers. It is empty if no file does, and None for other formats.
    """

    source: Path
    entries: list[Entry]
    categories: dict[str, int | None] = field(default_factory=dict)
    of_folders: bool = False
    whole_file: list[Entry] = field(default_factory=list)
    class_numbers: dict[int, str] | None = None

    def part(self, split: str) -> "Listing":
        entries = [entry for entry in self.entries if entry.split == split]
        return Listing(self.source, entries, self.categories, whole_file=self.entries)


Reader = Callable[[], Listing]


@dataclass(frozen=True)
class Source:
    """A data set in ``folder``: a reader for each named split, and one for all of it if there can be one."""

    folder: Path
    splits: dict[str, Reader] = field(default_factory=dict)
    whole: Reader | None = None


class Problems:
    """Collects what is wrong with a set, and raises or logs it unless ``only_collects``."""

    def __init__(self, only_collects: bool = False) -> None:
        self.only_collects = only_collects
        self.found: list[str] = []
        self.skipped: list[str] = []
        self.unreadable = UnreadableTally()
        self._counts: Counter[str] = Counter()

    def refuse(self, message: str) -> None:
        if not self.only_collects:
            raise UserError(message)
        self.found.append(message.replace("\n", " "))

    def warn(self, message: str, kind: str = "") -> None:
        """Only the first few of a ``kind`` reach the log."""
        self.found.append(message)
        self._counts[kind] += 1
        if not self.only_collects and (not kind or self._counts[kind] <= _LOGGED_OF_A_KIND):
            log.warning("%s", message)

    def skip(self, path: Path, reason: str) -> None:
        """Note a missing or unreadable image. Over 1% of ``unreadable.total`` are refused."""
        self.skipped.append(str(path))
        self.found.append(f"{path}: {reason}. Restore the image, or remove it from the set.")
        if not self.only_collects:
            self.unreadable.add({str(path): reason})

    def log_totals(self) -> None:
        for kind, count in self._counts.items():
            if kind and count > _LOGGED_OF_A_KIND and not self.only_collects:
                log.warning("In all, %s photos have %s. `fulgurite check` lists them.", f"{count:,}", kind)


@dataclass(frozen=True)
class ReadOptions:
    """The settings that the readers share.

    Attributes:
        images: ``data.images``.
        images_first: Whether to look there before looking beside the annotations.
        proposals: ``data.proposals``, which may look like annotations and lie among them.
        boxes: ``data.boxes``, where it lies among the set's files and is not the source of its tags.
        as_written: Whether to leave the photos' names as they are, without looking for the files.
    """

    problems: Problems
    images: Path | None = None
    images_first: bool = True
    group_by: str | None = None
    proposals: Path | None = None
    boxes: Path | None = None
    as_written: bool = False

    def image_finder(self, names: Sequence[str], source: Path, split: str = "") -> PhotoFinder | AsWritten:
        if self.as_written:
            return AsWritten(source)
        return PhotoFinder(names, source, split, self.images, self.images_first)

    def is_set_aside(self, path: Path) -> bool:
        """Whether it belongs to ``data.boxes``, and so not to the set."""
        return self.boxes is not None and path.resolve().is_relative_to(self.boxes)


def split_name(file: Path) -> str:
    """The split that a file is named after, as ``train2017`` in ``instances_train2017.json``."""
    words = re.split("[_. -]", file.stem.lower())
    kept = [word for word in words if word not in ("", "instances", "annotations", "coco", "labels", "tags")]
    return "_".join(kept) or file.stem.lower()


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    """The size that an annotation gives its photo, if it is two positive numbers."""
    try:
        size = float(height), float(width)
    except (TypeError, ValueError, OverflowError):
        return None
    return size if all(0 < side < float("inf") for side in size) else None


def as_text(setting: object) -> str | None:
    """A name from the settings, where YAML may have made a number of it."""
    return None if setting is None else str(setting)
