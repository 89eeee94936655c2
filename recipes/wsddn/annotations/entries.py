"""What an annotation file says, whatever its form, before any image is opened."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...data.lfs import LFS_POINTER, is_lfs_pointer
from ...data.tables.spellings import fold
from ...errors import UserError

log = logging.getLogger(__name__)

Box = tuple[float, float, float, float]
NOT_A_BOX: Box = (float("nan"),) * 4
_LOGGED_OF_A_KIND = 3

plain = lru_cache(maxsize=2**16)(fold)


class UnlabelledError(UserError):
    """The photos have no tags at all, as in a competition's test set."""


@dataclass(frozen=True, slots=True)
class Mark:
    """A tag or an object. Its box is 0-based x1, y1, x2, y2, or ``NOT_A_BOX`` if that was not legible."""

    name: str
    box: Box | None = None
    difficult: bool = False
    crowd: bool = False


@dataclass(slots=True, eq=False)
class Entry:
    """One photo as it is annotated.

    Attributes:
        name: Its path from ``folder``.
        place: The file and the line or element that names it, for messages.
        size: The height and width that the annotation states.
        fields: What else is said of it, for ``data.group_by``.
        trouble: Why no file was found for it.
        in_shares: Whether its boxes are in shares of the photo's sides, and not in pixels.
    """

    folder: Path
    name: str
    id: int | str
    place: str
    marks: list[Mark]
    size: tuple[float, float] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    trouble: str | None = None
    in_shares: bool = False

    @property
    def path(self) -> Path:
        return self.folder / self.name


@dataclass(frozen=True)
class Listing:
    """A split's entries, and the classes that its file declares, with their ids if they have any.

    With ``of_folders`` the tags are folders' names, and so distinct however alike they are spelt.
    ``whole_file`` has the entries of all splits, where a column or key of one file parts them.
    """

    source: Path
    entries: list[Entry]
    categories: dict[str, int | None] = field(default_factory=dict)
    of_folders: bool = False
    whole_file: list[Entry] = field(default_factory=list)


class Problems:
    """What is wrong with a set. With ``only_collects``, nothing is raised or logged."""

    def __init__(self, only_collects: bool = False) -> None:
        self.only_collects = only_collects
        self.found: list[str] = []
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

    def sum_up(self) -> None:
        for kind, count in self._counts.items():
            if kind and count > _LOGGED_OF_A_KIND and not self.only_collects:
                log.warning("In all, %s photos have %s. `fulgurite check` lists them.", f"{count:,}", kind)


@dataclass(frozen=True)
class Reading:
    """The settings that the readers share.

    Attributes:
        images: ``data.images``.
        images_first: Whether to look there before looking beside the annotations.
        proposals: ``data.proposals``, which may look like annotations and lie among them.
    """

    problems: Problems
    images: Path | None = None
    images_first: bool = True
    group_by: str | None = None
    proposals: Path | None = None


def some(names: Sequence[object], most: int = 8) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name)[:80] for name in names[:most]) + rest


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    try:
        size = float(height), float(width)
    except (TypeError, ValueError, OverflowError):
        return None
    return size if all(0 < side < float("inf") for side in size) else None


def read_limited(file: Path, limit: int) -> bytes:
    try:
        if (size := file.stat().st_size) > limit:
            raise UserError(f"{file} has {size:,} bytes, and the limit is {limit:,}. Use a part of it.")
        content = file.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    if is_lfs_pointer(content):
        raise UserError(f"Cannot read {file}: {LFS_POINTER}.")
    return content
