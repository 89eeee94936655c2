"""Find and read a pair list: either of LFW's forms, or two paths a line."""

import logging
import math
import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from ...data.sources.image_names import locate
from ...data.sources.listing import visible_entries
from ...data.tables.cells import is_image, whole_number
from ...data.tables.lists import Row, name_and_path, read_rows, skip_titles
from ...data.tables.spellings import fold
from ...errors import UserError
from ..verification import Pair

log = logging.getLogger(__name__)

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
_HEADERS = ((*_NAMED_COLUMNS, _SAME), _COLUMNS, _LFW_COLUMNS, _NAMED_COLUMNS)
_OUTCOMES = {
    **dict.fromkeys(("1", "+1", "true", "t", "yes", "y", "same", "match", "genuine", "positive"), True),
    **dict.fromkeys(("0", "-1", "false", "f", "no", "n", "different", "diff", "mismatch"), False),
    **dict.fromkeys(("impostor", "imposter", "negative"), False),
}

_Numbered = tuple[str, int]  # LFW's way to name name/name_0007.jpg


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


def read_pairs(file: Path, starts: Sequence[Path | None]) -> list[Pair]:
    """Read a pair list, in its order, with the absolute paths of files that exist.

    Its paths and names start at the first of ``starts`` that has the image: a folder, or a file's folder.
    """
    folders = [path if path.is_dir() else path.parent for path in starts if path]
    parser, promised = _PairParser(folders), 0

    def is_entry(row: Row) -> bool:
        nonlocal promised
        numbers = [whole_number(word[0]) for word in row.words()]
        if row.has_path() or _lfw_readings(row) or (any(numbers) and (promised or parser.has_person(row))):
            return True
        if len(numbers) <= 2 and all(numbers):  # "folds pairs" or "pairs", counted for each outcome
            promised = 2 * math.prod(filter(None, numbers))
        return False

    pairs = list(map(parser.parse, skip_titles(read_rows(file, *_HEADERS), _FORMS, is_entry)))
    if not pairs:
        raise UserError(f"{file} holds no pairs.\n{_FORMS}")
    if promised and len(pairs) not in (promised, promised // 2):
        log.warning("The header of %s promises %d pairs, but it holds %d.", file, promised, len(pairs))
    return pairs


def parse_outcome(text: str) -> bool | None:
    """Whether a cell calls a pair one person or two. None if it says neither."""
    return _OUTCOMES.get(text.lower(), _OUTCOMES.get(str(whole_number(text))))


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
            readings.append(((name(0, middle), number), (other, last)))
    return readings


class _PairParser:
    """Splits a row into its two images. Where it splits in several ways, the files that exist decide."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = list(dict.fromkeys(folders))
        self._numbered: dict[str, dict[int, list[str]]] = {}

    def parse(self, row: Row) -> Pair:
        paths, rest = row.split_paths()
        if len(paths) == 2 and (same := parse_outcome(rest)) is not None:
            return Pair(*self._both(row, paths[0], paths[1]), same)
        if len(paths) == 2 and not rest:
            pairs = self._by_names(row, paths[0], paths[1])
        elif not paths and (readings := _lfw_readings(row)):
            pairs = self._by_numbers(row, readings)
        else:
            raise row.error(_FORMS)
        if len(pairs) > 1:
            raise row.error("More than two images fit this line. Write the pair as 'path path 0|1'.")
        return pairs.pop()

    def has_person(self, row: Row) -> bool:
        """Whether the row starts with a person's name, and so is a damaged pair and no title."""
        return any(self._locate(row.text[: word.end()]) for word in row.words())

    def _by_names(self, row: Row, first: str, second: str) -> set[Pair]:
        """The pairs that fit a row without an outcome at its end. Names tell it, or a leading 0 or 1."""
        named = product(self._named(first), self._named(second))
        pairs = {Pair(one, other, person == other_person) for (person, one), (other_person, other) in named}
        for word, path in name_and_path(first):
            if (one := self._locate(f"{word}/{path}")) and (other := self._locate(f"{word}/{second}")):
                pairs.add(Pair(one, other, True))
            said = parse_outcome(word)
            if said is not None and (one := self._locate(path)) and (other := self._locate(second)):
                pairs.add(Pair(one, other, said))
        if not pairs and self._locate(first):
            raise row.error(_FORMS)
        if not pairs:
            raise self._missing(row, second if self._named(first) else first)
        return pairs

    def _both(self, row: Row, first: str, second: str) -> tuple[str, str]:
        one, other = self._locate(first), self._locate(second)
        if not one and not other:
            named = (self._named(first), self._named(second))
            one, other = (images[0][1] if len(images) == 1 else None for images in named)
        if not one or not other:
            raise self._missing(row, second if one else first)
        return one, other

    def _named(self, text: str) -> list[tuple[str, str]]:
        """The person and file of ``name a.jpg``: in the person's folder, or else where its own path says."""
        ways = name_and_path(text)
        files = [(name, file) for name, path in ways if (file := self._locate(f"{name}/{path}"))]
        files = files or [(name, file) for name, path in ways if (file := self._locate(path))]
        return [(self._locate(name) or (fold(name) if len(name) > 1 else name), file) for name, file in files]

    def _by_numbers(self, row: Row, readings: list[tuple[_Numbered, _Numbered]]) -> set[Pair]:
        pairs = {
            Pair(one, other, first[0] == second[0])
            for first, second in readings
            for one, other in product(self._images(*first), self._images(*second))
        }
        if not pairs:
            closest = max(readings, key=lambda reading: sum(bool(self._locate(name)) for name, _ in reading))
            name, number = next(image for image in closest if not self._images(*image))
            raise self._missing(row, f"{name}/{name}_{number:04d}.jpg")
        return pairs

    def _images(self, name: str, number: int) -> list[str]:
        """The files in a person's folder whose names end in the number."""
        if name not in self._numbered:
            numbered, folder = self._numbered.setdefault(name, {}), self._locate(name)
            for entry in visible_entries(Path(folder)) if folder and Path(folder).is_dir() else ():
                if is_image(entry.name) and (digits := re.search(r"(\d+)\.\w+$", entry.name)):
                    numbered.setdefault(int(digits[1]), []).append(os.path.normpath(entry))
        return self._numbered[name].get(number, [])

    def _locate(self, name: str) -> str | None:
        return locate(self.folders, name)

    def _missing(self, row: Row, name: str) -> UserError:
        return row.error(
            f"There is no image {name} in {' or '.join(map(str, self.folders))}.\n"
            "Correct the line, or set data.val_root to the folder that the list describes."
        )
