"""Read a text list of images and their labels.

A column may put the rows into splits. The rows of one split of ``list.csv`` then go by ``list.csv#train``.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...errors import UserError
from ..tables.cells import cell_at, whole_number
from ..tables.lists import Row, name_and_path, read_rows, skip_titles
from ..tables.reader import ANY_DELIMITER
from ..tables.spellings import fold, merge_spellings
from ..tables.split_columns import ROLES, SplitColumns, is_split_title, list_split_columns, split_name
from .files import ImageFiles
from .image_names import as_stored, locate

log = logging.getLogger(__name__)

LIST_ROW = "Each line needs an image's path and then its label, such as: alice/001.jpg 7"
LABEL_TITLES = "label|class(name|id)?|identity|person|category"
_PATH_TITLES = ("path|(image|img|file|imagefile)(path|name)?", "(image|img)id|photo|picture")
_HEADERS = [(titles, LABEL_TITLES) for titles in _PATH_TITLES]
_LST_FORMS = (
    re.compile(r"\d+\t(?P<label>[\d.]+)\t(?P<path>[^\t]+)"),  # MXNet's im2rec, with an index first
    re.compile(r"1\t(?P<path>[^\t]+\.\w+)\t(?P<label>\d+)"),  # insightface's, of faces that are aligned
)
_SPLITS = ROLES | {"trainval": "train"}


def file_and_split(source: Path) -> tuple[Path, str | None]:
    """Take ``list.csv#train`` apart. The split is None for a whole file."""
    name, _, suffix = source.name.rpartition("#")
    split = _SPLITS.get(split_name(suffix))
    return (source.with_name(name), split) if name and split and not source.exists() else (source, None)


def are_of_one_list(first: Path | None, second: Path | None) -> bool:
    """Whether these are two splits of the same list."""
    return bool(
        first and second and first != second and file_and_split(first)[0] == file_and_split(second)[0]
    )


def splits_of_list(file: Path) -> tuple[Path | None, Path | None]:
    """The training and the validation rows of a list with a column of splits, or else all of it."""
    sizes: Counter[str] = Counter()
    columns = None
    with suppress(UserError):  # reading the list says what is wrong
        rows = dropwhile(lambda row: not row.has_path(), read_rows(file, *_HEADERS))
        if (first := next(rows, None)) and (columns := list_split_columns(first)):
            sizes.update(_split_of(row, columns) for row in chain([first], rows))
    held = [split for split in ("val", "test") if split in sizes]
    if not (columns and held) or columns.means_usable(sizes):
        return file, None
    log.info("Taking the splits from a column of %s, with its %s rows for validation.", file, held[0])
    train, val = (file.with_name(f"{file.name}#{split}") for split in ("train", held[0]))
    return train if "train" in sizes else None, val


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
    file, split = file_and_split(source)
    folder, rows = file.parent, _entries(file, split)
    if not (first := next(rows, None)):
        return
    labels: dict[str, str] = {}
    any_exists, label_first = False, not first.split_paths()[1]
    for row in chain([first], rows):
        paths, rest = row.split_paths()
        if len(paths) != 1 or not (rest or label_first):
            raise row.error(LIST_ROW)
        if rest and label_first:
            raise row.error(f"Line {first.number} has its label before the path. Write all in one order.")
        if label_first:
            rest, paths[0] = _label_and_path(row, paths[0])
        name, label = as_stored(folder, paths[0]), _class_name(row, rest)
        any_exists = any_exists or os.access(folder / name, os.F_OK)
        if name not in labels:
            labels[name] = label
            yield name, label
        elif labels[name] != label and (len(label) == 1 or fold(labels[name]) != fold(label)):
            raise row.error(f"An earlier line gives this image the label {labels[name]}. Remove one of them.")
    if not any_exists:
        raise first.error(
            f"Neither this image nor any other of the list exists. Paths start at {folder}: "
            "move the list, or make them absolute."
        )
    if label_first and _are_row_numbers(list(labels.values())):
        raise first.error(
            "The numbers before the paths count the lines, so they seem to be no labels.\n"
            "Write each image's label after its path or, if these are the labels, add the header: label,path"
        )


def _entries(file: Path, wanted: str | None) -> Iterator[Row]:
    """The rows of the ``wanted`` split, or of all, with those of a ``.lst`` file put as ``path label``."""
    rows = tqdm(read_rows(file, *_HEADERS), desc=f"Reading {file.name}", unit="line", delay=1, leave=False)
    columns = None
    for row in skip_titles(rows, LIST_ROW, _is_entry):
        if columns is None:
            columns = list_split_columns(row)
        split = _split_of(row, columns) if columns else None
        if wanted in (None, split) and not _is_absent(row):
            found = _LST_FORMS[0].fullmatch(row.text) or _LST_FORMS[1].fullmatch(row.text)
            yield row._replace(text=f"{found['path']}\t{found['label']}") if found else row


def _is_entry(row: Row) -> bool:
    if not row.has_path() and len(titles := ANY_DELIMITER.split(row.text)) == 2 and is_split_title(titles[1]):
        raise row.error(f"The second column tells the split, and none the class.\n{LIST_ROW}")
    return row.has_path()


def _split_of(row: Row, columns: SplitColumns) -> str:
    return _SPLITS[columns.split_of(row.number, row.cells)]


def _is_absent(row: Row) -> bool:
    """Open Images gives the confidence 0 to a class that was looked for and is not there."""
    column = row.header.index("confidence") if "confidence" in row.header else None
    return column is not None and whole_number(cell_at(row.cells, column)) == 0


def _are_row_numbers(labels: list[str]) -> bool:
    return len(labels) > 2 and any(labels == list(map(str, range(n, n + len(labels)))) for n in (0, 1))


def _label_and_path(row: Row, text: str) -> tuple[str, str]:
    """Split ``label;path``. The image that exists tells where the label ends, or else the one separator."""
    folders, ways = [row.file.parent], name_and_path(text)
    if len(ways) > 1:
        marked = [(label, path) for label, path in ways if text[len(label) : -len(path)].strip()]
        tabbed = [(label, path) for label, path in ways if text[len(label)] == "\t"]
        ways = [(label, path) for label, path in ways if locate(folders, path)] or tabbed or marked
    if len(ways) != 1 or locate(folders, text):
        raise row.error(LIST_ROW)
    return ways[0]


def _class_name(row: Row, text: str) -> str:
    if (number := whole_number(text)) is not None:
        return str(number)
    quoted = (row.text.endswith(f'"{text}') or row.text.startswith(f'{text}"')) and '"' not in text
    has_more = re.search(r'^[-+]?[\d.]+\s|[\t,;|"]', text)
    if re.fullmatch(r"[-+]?[\d.\s]+", text) or (has_more and not (quoted or _commas_are_text(row, text))):
        raise row.error(
            f"The label is {text!r}. Give one whole number from 0 up, or one name.\n"
            "Further columns need a header, with just one titled path and one titled label."
        )
    return text


def _commas_are_text(row: Row, label: str) -> bool:
    """Between tabs or semicolons, a spreadsheet saves ``Smith, John`` without quotes."""
    cells = [cell.strip(' "') for cell in re.split("[\t;]", row.text)]
    return label in (cells[0], cells[-1]) and not re.search(r'^[-+]?[\d.]+[\s,]|[|"]', label)
