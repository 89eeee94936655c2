"""Read a table that gives each image any number of labels, and tell it from a list of one label each.

In the ``ImageFiles`` that come of it, a class is one combination of tags, which ``tags_of`` takes apart. So
these images are hashed, selected and loaded as any others are.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from fulgurite.data.recordio.paths import is_rec

from ...errors import UserError
from ..tables.cells import cell_at, is_image, parse_flag, title_key, whole_number
from ..tables.reader import Table, read_table
from ..tables.spellings import fold, merge_spellings
from ..tables.split_columns import role_of, table_splits
from ..tables.tag_columns import find_tag_columns, log_tag_columns
from ..tables.tag_rows import find_in_split, run_together, tag_rows
from . import layouts
from .files import ImageFiles, sorted_classes
from .image_names import ImageFinder, NoImagesError, subfolder
from .label_list import LABEL_TITLES, file_and_split
from .listing import image_folders, visible_entries

log = logging.getLogger(__name__)

ROBOFLOW, _NO_CLASS = "_classes.csv", "Unlabeled"
_JOINER = "\0"  # which neither a table nor a folder's name can hold
_MAX_TEXT_BYTES = 2**24  # a larger file that is not named as a table is a list


def tags_of(class_name: str) -> list[str]:
    return class_name.split(_JOINER) if class_name else []


def classes_of(combinations: Iterable[str]) -> list[str]:
    return sorted_classes({tag for name in combinations for tag in tags_of(name)})


class LabelledSets:
    """``find_parts``, ``find_images`` and ``training_images`` of ``layouts``, for tag tables too.

    Args:
        multi_label: Whether images have several labels. None leaves that to the files.
    """

    def __init__(self, multi_label: bool | None) -> None:
        self.multi_label = multi_label
        self._tables: dict[Path, _TagTable | None] = {}

    def find_parts(self, root: Path | None, val_root: Path | None) -> tuple[Path | None, Path | None]:
        val_root = _roboflow_table(val_root) or val_root
        train, val = self.table_parts(root) if root else (None, None)
        return (train, val_root or val) if train or val else layouts.find_parts(root, val_root)

    def table_parts(self, root: Path) -> tuple[Path | None, Path | None]:
        """The tables, or their splits, to train and to validate on. Both are None in any other layout."""
        if not root.is_dir():
            return table.parts(root) if (table := self._table(root)) else (None, None)
        train, val = (
            subfolder(root, *names) for names in (layouts.TRAIN_FOLDERS, layouts.VALIDATION_FOLDERS)
        )
        return _roboflow_table(root) or _roboflow_table(train), _roboflow_table(val)

    def find_images(self, source: Path, known: Sequence[str] = ()) -> ImageFiles:
        table = self._table(source)
        return table.images(file_and_split(source)[1], known) if table else layouts.find_images(source, known)

    def training_images(self, source: Path, val_source: Path | None, known: Sequence[str] = ()) -> ImageFiles:
        if not self._table(source):
            return layouts.training_images(source, val_source, known)
        if len((files := self.find_images(source, known)).class_names) < 2:
            raise UserError(
                f"No two images of {source} differ in their labels, so there is nothing to learn."
            )
        return files

    def _table(self, source: Path) -> "_TagTable | None":
        file = file_and_split(source)[0]
        if file not in self._tables:
            self._tables[file] = self._read(file) if file.is_file() and not is_rec(file.name) else None
        return self._tables[file]

    def _read(self, file: Path) -> "_TagTable | None":
        """None leaves the file to the reader of lists, which says what is wrong with it."""
        if self.multi_label or file.name == ROBOFLOW:
            return _TagTable(read_table(file))
        if file.suffix.lower() not in (".csv", ".tsv") and file.stat().st_size > _MAX_TEXT_BYTES:
            return None
        try:
            table = read_table(file)
        except UserError:
            return None
        try:
            tags = _TagTable(table)
        except UserError:
            if _label_column(table) is None and len(_flag_columns(table)) > 1:
                raise
            return None
        return None if tags.is_a_list(self.multi_label) else tags


class _TagTable:
    """Rows that name the same image add up, and the first of them gives its split."""

    def __init__(self, table: Table) -> None:
        if not table.rows:
            raise UserError(f"{table.file} names no image. Add a row for each, such as: 001.jpg,cat,dog")
        self.table, self.file, splits = table, table.file, list[str]()
        if table.file.name == ROBOFLOW and len(classes := _flag_columns(table)) == len(table.header) - 1 > 0:
            for index in classes:  # whatever they are called, as they hold nothing else
                _require_flags(table, index)
            self.columns, self.flags = classes, True
        else:
            split_columns, splits = table_splits(table, None)
            self.columns, self.flags = find_tag_columns(table, {table.file_column, *split_columns}, False)
        self.classes = [i for i in self.columns if not (self.flags and table.header[i] == _NO_CLASS)]
        self.rows = list(tag_rows(table, self.classes or self.columns, self.flags))
        roles = {name: (role_of(name) or "").replace("trainval", "train") for name in set(splits)}
        self.splits = [roles[name] for name in splits] or [""] * len(self.rows)

    def is_a_list(self, multi_label: bool | None) -> bool:
        """Whether it is ``path label`` lines, whose labels may hold commas and spaces."""
        if _label_column(self.table) not in (None, *self.columns):
            return True
        if self.flags:
            return len(self.columns) < 2
        if not any(is_image(row.name) for row in self.rows):  # a list's names have their suffixes
            return not self.table.header
        if multi_label is False:
            return True
        title = title_key(cell_at(self.table.header, self.columns[0]))
        if re.search("(tags|labels|classes|categories|keywords)$", title):
            return not self._refusal_of_spaces() and all(len(tags) == 1 for tags in self._tags_by_name())
        single_cells = {cell_at(row.cells, self.columns[0]) for row in self.rows}
        if any(len(tags) > 1 for tags in self._tags_by_name(whole_cells=True)):
            return False
        return (
            not any(re.search(r"[;|]|^\[.*,", cell) for cell in single_cells) and not self._commas_part_tags()
        )

    def _commas_part_tags(self) -> bool:
        """Whether the parts of ``cat, dog`` mostly occur elsewhere too, as those of ``cat, tabby`` do not."""
        combinations = {frozenset(map(fold, row.tags)): row for row in self.rows}
        counts = Counter(tag for tags in combinations for tag in tags)
        several = [row for tags, row in combinations.items() if len(tags) > 1]
        shared = [row for row in several if any(counts[fold(tag)] > 1 for tag in row.tags)]
        if shared and 2 * len(shared) <= len(several):
            label = cell_at(shared[0].cells, self.columns[0])
            log.warning(
                "%s has %r, which is taken as one class. If not, add data.multi_label=true.",
                shared[0].place,
                label,
            )
        return 2 * len(shared) > len(several)

    def parts(self, source: Path) -> tuple[Path | None, Path | None]:
        """The training and the validation rows, as ``list.csv#train``, or else all that ``source`` names."""
        held = [split for split in ("val", "test") if split in self.splits]
        if source != self.file or not held:
            return source, None
        log.info("Taking the splits from a column of %s, with its %s rows for validation.", source, held[0])
        train, val = (source.with_name(f"{source.name}#{split}") for split in ("train", held[0]))
        return train if "train" in self.splits else None, val

    def images(self, split: str | None, known: Sequence[str]) -> ImageFiles:
        folder, listed = self._listed
        counts = Counter(tag for _, tags in listed.values() for tag in tags)
        merged = merge_spellings(counts, self.file, known)
        chosen = ((name, tags) for name, (own, tags) in listed.items() if split in (None, own))
        return ImageFiles(
            folder, ((name, _JOINER.join(sorted({merged[t] for t in tags}))) for name, tags in chosen)
        )

    @cached_property
    def _listed(self) -> tuple[Path, dict[str, tuple[str, set[str]]]]:
        """The images' folder, and each one's split and tags. A missing one is named when it is decoded."""
        log_tag_columns(self.table, self.classes or self.columns, self.flags)
        if row := next((row for row in self.rows if row.fault), None):
            raise UserError(f"{row.place} {row.fault}")
        if refusal := self._refusal_of_spaces():
            raise UserError(refusal)
        try:
            names = list(dict.fromkeys(row.name for row in self.rows))
            finder = ImageFinder(names, self.file, self.file.stem, None, False)
        except NoImagesError as error:
            first = str(error).partition("\n")[0]
            raise UserError(f"{first}\nMove the table to the folder that its names start from.") from None
        listed: dict[str, tuple[str, set[str]]] = {}
        for row, split in zip(self.rows, self.splits, strict=True):
            name, problem = find_in_split(finder.find, row.name, split)
            is_title = not (listed or self.table.header)
            if problem and not is_image(row.name) and (is_title or len(row.cells) == 1):
                log.warning("%s names no image, so it is left out: %r", row.place, row.name)
                continue
            if problem and "could be any" in problem:
                raise UserError(f"{row.place} names {row.name!r}: {problem.partition(', or set')[0]}.")
            tags = listed.setdefault(name, (split, set()))[1]
            tags.update(() if row.is_absent else map(_plain, row.tags))
        return finder.folder, listed

    def _refusal_of_spaces(self) -> str | None:
        if self.flags or any(row.is_parted for row in self.rows):
            return None
        return run_together({fold(tag): row.place for row in reversed(self.rows) for tag in row.tags})

    def _tags_by_name(self, whole_cells: bool = False) -> Iterable[set[str]]:
        found = defaultdict[str, set[str]](set)
        for row in self.rows:
            tags = filter(None, (cell_at(row.cells, i) for i in self.columns)) if whole_cells else row.tags
            found[row.name].update(() if row.is_absent else (fold(_plain(tag)) for tag in tags))
        return found.values()


def _plain(tag: str) -> str:
    """``7`` for a spreadsheet's ``7.0``."""
    return tag if (number := whole_number(tag)) is None else str(number)


def _flag_columns(table: Table) -> list[int]:
    """Those whose filled cells mostly say yes or no."""
    columns = {
        i: [*filter(None, table.column(i))] for i in range(len(table.header)) if i != table.file_column
    }
    return [i for i, cells in columns.items() if 2 * sum(parse_flag(c) is None for c in cells) <= len(cells)]


def _require_flags(table: Table, index: int) -> None:
    for line, cells in table.rows:
        if (cell := cell_at(cells, index)) and parse_flag(cell) is None:
            raise UserError(
                f"{table.file}, line {line} has {cell!r} under {table.header[index]!r}. Write 0 or 1."
            )


def _label_column(table: Table) -> int | None:
    """The one that a list would take its labels from. ``person`` may be a class among others."""
    column = table.find_column(LABEL_TITLES)
    is_a_class = column is not None and title_key(table.header[column]) == "person"
    return None if is_a_class and column in _flag_columns(table) else column


def _roboflow_table(folder: Path | None) -> Path | None:
    """Folders of classes go before it."""
    if not (folder and (folder / ROBOFLOW).is_file()):
        return None
    return None if len(list(islice(image_folders(visible_entries(folder)), 2))) > 1 else folder / ROBOFLOW
