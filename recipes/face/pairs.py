"""Pairs of images to verify: read from a user's list, or drawn from identities."""

import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.images.decode import IMAGE_SUFFIXES
from ..data.sources.label_list import as_stored
from ..data.sources.layouts import visible_entries
from ..data.tables.lists import Row, name_and_path, read_rows, whole_number
from ..data.tables.spellings import fold
from ..errors import UserError

log = logging.getLogger(__name__)

PAIR_SEED = 0  # not the run's, so that the same identities give the same pairs in every run and in a pack
PAIRS_OF_EACH_KIND = 3000  # as in LFW
_FORMS = (
    "A pair is written 'path path 1' (0 for different people), 'name 1 2', 'name 1 other_name 2' or "
    "'name a.jpg other_name b.jpg'."
)
_SAME = "(is)?same|match|label|decision"
_COLUMNS = ("first|(path|file|image|img)[1ax]", "second|(path|file|image|img)[2by]", _SAME)
_LFW_COLUMNS, _NAMED_COLUMNS = (
    tuple(f"({title}){side}" for side in "12" for title in ("name|person", image))
    for image in ("n|(image)?num(ber)?", "path|file|image|img")
)
_NAMINGS = ((*_NAMED_COLUMNS, _SAME), _COLUMNS, _LFW_COLUMNS, _NAMED_COLUMNS)
_OUTCOMES = {
    **dict.fromkeys(("1", "+1", "true", "t", "yes", "y", "same", "match", "genuine", "positive"), True),
    **dict.fromkeys(("0", "-1", "false", "f", "no", "n", "different", "diff", "mismatch"), False),
    **dict.fromkeys(("impostor", "imposter", "negative"), False),
}


class Pair(NamedTuple):
    first: str
    second: str
    same: bool


def find_pair_list(folders: Sequence[Path], split: str) -> Path | None:
    """The file in ``folders`` with "pair" in its name. One named after another split is not a candidate."""
    others = [word for word in ("train", "test") if word not in split.lower()]
    if split.lower().startswith("val") and not any((folder / "test").is_dir() for folder in folders):
        others.remove("test")
    found = [
        Path(entry)
        for folder in folders
        for entry in visible_entries(folder)
        if re.search(r"pair.*\.(txt|csv|tsv)$", entry.name.lower())
        and not any(word in entry.name.lower() for word in others)
    ]
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise UserError(f"There are several pair lists: {names}. Choose one, as in data.pairs={found[0]}")
    return found[0] if found else None


def pair_list_for(validation: Path | None, root: Path | None) -> Path | None:
    """The list in a validation folder or, if that lies in ``root``, beside it."""
    if validation is None or not validation.is_dir():
        return None
    return find_pair_list([validation, root] if root == validation.parent else [validation], validation.name)


def read_pairs_from(file: Path, images: Path | None, root: Path | None) -> list[Pair]:
    """Its paths may start at the ``images``, at the list itself or at ``root``, each a folder or a file."""
    starts = filter(None, (images, file, root))
    return read_pairs(file, [path if path.is_dir() else path.parent for path in starts])


def read_pairs(file: Path, folders: Sequence[Path]) -> list[Pair]:
    """Read a pair list in either of LFW's forms, or of lines with two paths and an outcome or names.

    Args:
        file: The list.
        folders: Where its paths and names may start. The first that has the image is taken.

    Returns:
        The pairs in the list's order, with the absolute paths of files that exist.
    """
    finder = _ImageFinder(folders)
    pairs: list[Pair] = []
    promised = None
    for place, row in enumerate(read_rows(file, *_NAMINGS)):
        paths, rest = row.split_paths()
        if paths:
            if len(paths) != 2 or (rest and _outcome(rest) is None):
                raise row.error(_FORMS)
            pairs.append(finder.by_paths(row, paths[0], paths[1], _outcome(rest)))
            continue
        numbers = [whole_number(word[0]) for word in row.words()]
        if readings := _lfw_readings(row):
            pairs.append(finder.by_numbers(row, readings))
        elif pairs or ((promised or finder.knows(row)) and any(numbers)):
            raise row.error(_FORMS)
        elif len(numbers) <= 2 and all(numbers):  # "folds pairs" or "pairs", counted for each outcome
            promised = 2 * math.prod(filter(None, numbers))
        else:
            row.skip_as_title(place, _FORMS)
    if not pairs:
        raise UserError(f"{file} holds no pairs.\n{_FORMS}")
    if promised is not None and len(pairs) not in (promised, promised // 2):
        log.warning("The header of %s promises %d pairs, but it holds %d.", file, promised, len(pairs))
    return pairs


def _outcome(text: str) -> bool | None:
    return _OUTCOMES.get(text.lower(), _OUTCOMES.get(str(whole_number(text))))


class _Named(NamedTuple):
    """An image that a row gives as ``name a.jpg``."""

    person: str
    path: str


class _Numbered(NamedTuple):
    """LFW's way to name ``name/name_0007.jpg``."""

    name: str
    number: int


def _lfw_readings(row: Row) -> list[tuple[_Numbered, _Numbered]]:
    """Each way to take the row as ``name i name j`` or ``name i j``: names may hold spaces and numbers."""
    words = row.words()
    last = whole_number(words[-1][0])
    if last is None:
        return []

    def name(start: int, stop: int) -> str:
        return row.text[words[start].start() : words[stop - 1].end()].replace("\xa0", " ")

    readings = []
    for middle in range(1, len(words) - 1):
        if (number := whole_number(words[middle][0])) is not None:
            other = name(middle + 1, len(words) - 1) if middle < len(words) - 2 else name(0, middle)
            readings.append((_Numbered(name(0, middle), number), _Numbered(other, last)))
    return readings


class _ImageFinder:
    """Turns what a row says into the files that it means."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = list(dict.fromkeys(folders))
        self._numbered: dict[str, dict[int, list[str]]] = {}

    def knows(self, row: Row) -> bool:
        """Whether the row starts with a person's name, and so is a damaged pair and no title."""
        return any(self._locate(row.text[: word.end()]) for word in row.words())

    def by_paths(self, row: Row, first: str, second: str, same: bool | None) -> Pair:
        """Both may have a name before them. Without ``same``, the names tell, or a leading 0 or 1."""
        if same is not None:
            return Pair(*self._both(row, first, second), same)
        pairs = {
            Pair(one.path, other.path, one.person == other.person)
            for one in self._named(first)
            for other in self._named(second)
        }
        for word, path in name_and_path(first):
            if (one := self._file(f"{word}/{path}")) and (other := self._file(f"{word}/{second}")):
                pairs.add(Pair(one, other, True))
            said = _outcome(word)
            if said is not None and (one := self._file(path)) and (other := self._file(second)):
                pairs.add(Pair(one, other, said))
        if len(pairs) > 1:
            raise row.error("More than two images fit this line. Write the pair as 'path path 0|1'.")
        if not pairs and self._file(first):
            raise row.error(_FORMS)
        if not pairs:
            raise self._missing(row, second if self._named(first) else first)
        return pairs.pop()

    def _both(self, row: Row, first: str, second: str) -> tuple[str, str]:
        one, other = self._file(first), self._file(second)
        if not one and not other:
            named = (self._named(first), self._named(second))
            one, other = (images[0].path if len(images) == 1 else None for images in named)
        if not one or not other:
            raise self._missing(row, second if one else first)
        return one, other

    def _named(self, text: str) -> list[_Named]:
        """The image is in the person's folder or, failing that, where its own path says."""
        readings = name_and_path(text)
        return [
            _Named(str(self._locate(name)), found)
            for name, path in readings
            if (found := self._file(f"{name}/{path}"))
        ] or [_Named(self._person(name), found) for name, path in readings if (found := self._file(path))]

    def _person(self, name: str) -> str:
        return str(self._locate(name) or (fold(name) if len(name) > 1 else name))

    def _file(self, path: str) -> str | None:
        found = self._locate(path)
        return os.path.normpath(found) if found else None

    def by_numbers(self, row: Row, readings: list[tuple[_Numbered, _Numbered]]) -> Pair:
        possible = [reading for reading in readings if all(map(self._images, reading))]
        if not possible:
            closest = max(readings, key=lambda reading: sum(bool(self._locate(i.name)) for i in reading))
            name, number = next(image for image in closest if not self._images(image))
            raise self._missing(row, f"{name}/{name}_{number:04d}.jpg")
        first, second = possible[0]
        images = self._images(first) + self._images(second)
        if len(possible) > 1 or len(images) > 2:
            raise row.error("More than two images fit this line. Write the pair as 'path path 0|1'.")
        return Pair(images[0], images[1], first.name == second.name)

    def _images(self, image: _Numbered) -> list[str]:
        """The files in a person's folder whose names end in the number."""
        if image.name not in self._numbered:
            numbered = self._numbered[image.name] = {}
            folder = self._locate(image.name)
            for entry in visible_entries(folder) if folder and folder.is_dir() else ():
                digits = re.search(r"(\d+)\.\w+$", entry.name)
                if digits and entry.name.lower().endswith(IMAGE_SUFFIXES):
                    numbered.setdefault(int(digits[1]), []).append(os.path.normpath(entry))
        return self._numbered[image.name].get(image.number, [])

    def _locate(self, name: str) -> Path | None:
        candidates = (folder / as_stored(folder, name) for folder in self.folders)
        return next((path for path in candidates if os.access(path, os.F_OK)), None)

    def _missing(self, row: Row, name: str) -> UserError:
        return row.error(
            f"There is no image {name} in {' or '.join(map(str, self.folders))}.\n"
            "Correct the line, or set data.val_root to the folder that the list describes."
        )


def draw_pairs(identities: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw as many same as different pairs, none twice, and at most ``PAIRS_OF_EACH_KIND`` of each.

    Identities share the same pairs as evenly as their images allow, or the few people with hundreds
    of photos would supply nearly all of them.

    Args:
        identities: Who each image shows, ``[N]``.
        seed: Decides the draw.

    Returns:
        Image indices ``[P, 2]``, and whether each pair is one person, ``[P]``. Outcomes alternate, so
        contiguous folds are balanced.
    """
    rng = np.random.default_rng(seed)
    order = np.argsort(identities, kind="stable")
    sizes = np.unique(identities, return_counts=True)[1]
    # In this order, an image's later partners are first its own identity's, up to `ends`, then the others'.
    after, ends = np.arange(len(order)) + 1, np.repeat(sizes.cumsum(), sizes)
    available = sizes * (sizes - 1) // 2
    different = int((len(order) - ends).sum())
    count = min(PAIRS_OF_EACH_KIND, int(available.sum()), different)

    picks: list[int] = []
    starts = available.cumsum() - available
    for place, identity in enumerate(np.argsort(available, kind="stable")):
        share = min(available[identity], (count - len(picks)) // (len(sizes) - place))
        picks.extend(starts[identity] + rng.choice(available[identity], share, replace=False))
    same_pairs = _nth_pairs(rng.permutation(np.array(picks, np.int64)), after, ends)
    different_pairs = _nth_pairs(rng.choice(different, count, replace=False), ends, len(order))
    pairs = np.stack([same_pairs, different_pairs], axis=1).reshape(-1, 2)
    return order[pairs], np.tile([True, False], count)


def _nth_pairs(picks: np.ndarray, start: np.ndarray, stop: np.ndarray | int) -> np.ndarray:
    """Rows ``picks`` of the list of all (i, j) with start[i] ≤ j < stop[i], without building that list."""
    counts = stop - start
    totals = counts.cumsum()
    first = np.searchsorted(totals, picks, side="right")
    return np.stack([first, start[first] + picks - (totals - counts)[first]], axis=1)
