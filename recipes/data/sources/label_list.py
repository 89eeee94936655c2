"""A text list of images and their labels."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...errors import UserError
from ..tables.lists import Row, name_and_path, read_rows, whole_number
from ..tables.spellings import fold, merge_spellings
from .files import ImageFiles
from .list_splits import file_and_split, is_split_title, may_mean_usable, part_of, with_splits

log = logging.getLogger(__name__)

LIST_ROW = "Each line needs an image's path and then its label, such as: alice/001.jpg 7"
_LIST_COLUMNS = (
    "path|(image|img|file|imagefile)(path|name)?",
    "label|class(name|id)?|identity|person|category",
)
_LST_FORMS = (
    re.compile(r"\d+\t(?P<label>[\d.]+)\t(?P<path>[^\t]+)"),  # MXNet's im2rec, with an index first
    re.compile(r"1\t(?P<path>[^\t]+\.\w+)\t(?P<label>\d+)"),  # insightface's, of faces that are aligned
)


def splits_of_list(file: Path) -> tuple[Path | None, Path | None]:
    """The training and the validation rows of a list with a column of splits, or else all of it."""
    splits: Counter[str | None] = Counter()
    doubtful = None
    with suppress(UserError):  # reading the list says what is wrong
        for row, split in with_splits(read_rows(file, _LIST_COLUMNS)):
            if split is None and row.split_paths()[0]:
                break
            if split and not splits[split]:
                doubtful = may_mean_usable(row)
            splits[split] += 1
    if doubtful and 2 * splits["train"] < splits["val"]:
        if not splits["train"]:
            return file, None
        raise UserError(
            f"Most rows of {file} are marked as valid, which could mean validation, or usable.\n"
            "Call that column validation for the first. For the second, remove it and the unmarked rows."
        )
    if not (held := [split for split in ("val", "test") if split in splits]):
        return file, None
    log.info("Taking the splits from a column of %s, with its %s rows for validation.", file, held[0])
    return part_of(file, "train") if "train" in splits else None, part_of(file, held[0])


def listed_images(file: Path, known: Sequence[str] = ()) -> ImageFiles:
    """The list's images, with the spellings of a label as one class. ``known`` is ``merge_spellings``'s."""
    files = ImageFiles(file.parent, read_label_list(file))
    typed = files.class_names
    merged = merge_spellings(dict(zip(typed, np.bincount(files.labels).tolist(), strict=True)), file, known)
    if all(label == name for label, name in merged.items()):
        return files
    return ImageFiles(file.parent, ((files.name(i), merged[typed[n]]) for i, n in enumerate(files.labels)))


def read_label_list(source: Path) -> Iterator[tuple[str, str]]:
    """Each image's path from the list's folder, and its label as it is typed."""
    file, wanted = file_and_split(source)
    labels: dict[str, str] = {}
    first: Row | None = None
    any_exists = label_first = False
    rows = tqdm(
        read_rows(file, _LIST_COLUMNS), desc=f"Reading {file.name}", unit="line", delay=1, leave=False
    )
    for place, (row, split) in enumerate(with_splits(map(_path_first, rows))):
        paths, rest = row.split_paths()
        if not paths and first is None:
            if len(titles := re.split(r"[,;\t|]", row.text)) == 2 and is_split_title(titles[1]):
                raise row.error(f"The second column tells the split, and none the class.\n{LIST_ROW}")
            row.skip_as_title(place, LIST_ROW)
            continue
        if (wanted and split != wanted) or _is_absent(row):
            continue
        if first is None:
            first, label_first = row, not rest
        if len(paths) != 1 or not (rest or label_first):
            raise row.error(LIST_ROW)
        if rest and label_first:
            raise row.error(f"Line {first.number} has its label before the path. Write all in one order.")
        if label_first:
            rest, paths[0] = _label_and_path(row, paths[0])
        name, label = as_stored(file.parent, paths[0]), _class_name(row, rest)
        any_exists = any_exists or os.access(file.parent / name, os.F_OK)
        if name not in labels:
            labels[name] = label
            yield name, label
        elif labels[name] != label and (len(label) == 1 or fold(labels[name]) != fold(label)):
            raise row.error(f"An earlier line gives this image the label {labels[name]}. Remove one of them.")
    if first and not any_exists:
        raise first.error(
            f"Neither this image nor any other of the list exists. Paths start at {file.parent}: "
            "move the list, or make them absolute."
        )
    if first and label_first and _are_row_numbers(list(labels.values())):
        raise first.error(
            "The numbers before the paths count the lines, so they seem to be no labels.\n"
            "Write each image's label after its path or, if these are the labels, add the header: label,path"
        )


def _is_absent(row: Row) -> bool:
    """Open Images gives the confidence 0 to a class that was looked for and is not there."""
    return whole_number(row.others.get("confidence", "")) == 0


def _are_row_numbers(labels: list[str]) -> bool:
    return len(labels) > 2 and any(labels == list(map(str, range(n, n + len(labels)))) for n in (0, 1))


def _label_and_path(row: Row, text: str) -> tuple[str, str]:
    """Of ``label;path``. The image that exists tells where the label ends, or else the one separator does."""

    def exists(path: str) -> bool:
        return os.access(row.file.parent / as_stored(row.file.parent, path), os.F_OK)

    readings = name_and_path(text)
    if len(readings) > 1:
        marked = [(label, path) for label, path in readings if text[len(label) : -len(path)].strip()]
        tabbed = [(label, path) for label, path in readings if text[len(label)] == "\t"]
        readings = [reading for reading in readings if exists(reading[1])] or tabbed or marked
    if len(readings) != 1 or exists(text):
        raise row.error(LIST_ROW)
    return readings[0]


def _path_first(row: Row) -> Row:
    for form in _LST_FORMS:
        if found := form.fullmatch(row.text):
            return replace(row, text=f"{found['path']}\t{found['label']}")
    return row


def as_stored(folder: Path, name: str) -> str:
    """macOS writes the accents in file names apart from their letters; editors write them joined."""
    if name.isascii():
        return name
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((spelling for spelling in spellings if os.access(folder / spelling, os.F_OK)), name)


def _class_name(row: Row, text: str) -> str:
    if (number := whole_number(text)) is not None:
        return str(number)
    quoted = (row.text.endswith(f'"{text}') or row.text.startswith(f'{text}"')) and '"' not in text
    has_more = re.search(r'^[-+]?[\d.]+\s|[\t,;|"]', text)
    if re.fullmatch(r"[-+]?[\d.\s]+", text) or (has_more and not quoted):
        raise row.error(f"The label is {text!r}. Give one whole number from 0 up, or one name, and no more.")
    return text
