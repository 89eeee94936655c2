"""Read a CSV of files and tags, with boxes or without."""

from functools import cache, partial
from pathlib import Path

from ....data.tables.cells import cell_at, is_image, parse_number
from ....data.tables.reader import is_image_table, read_table
from ....data.tables.spellings import fold
from ....data.tables.split_columns import table_splits
from ....data.tables.tag_columns import FORM, find_tag_columns, log_tag_columns
from ....data.tables.tag_rows import find_in_split, run_together, tag_rows
from ....errors import UserError, quote_some
from ..entries import Annotation, Entry, Listing, Reader, ReadOptions, split_name, stated_size
from .box_columns import find_box_columns
from .voc import complete_from_xml


class TagTable:
    """A CSV of tags. Rows that name the same photo add up, and the first of them gives its split.

    Attributes:
        read_all: Reads all of it, once.
        splits: A reader for each split that a column names.
    """

    def __init__(self, file: Path, options: ReadOptions) -> None:
        self.table, self.options = read_table(file), options
        if not self.table.rows:
            raise UserError(f"{file} names no photo.\n{FORM}")
        self._split_columns, self._row_splits = table_splits(self.table, options.group_by)
        self.read_all = cache(self._read)
        names = dict.fromkeys(self._row_splits)
        self.splits: dict[str, Reader] = {name: partial(self._read_split, name) for name in names}
        self.boxes = find_box_columns(self.table)

    def _read_split(self, name: str) -> Listing:
        return self.read_all().part(name)

    def _tag_columns(self) -> tuple[list[int], bool]:
        table, group = self.table, fold(self.options.group_by or "")
        taken = {table.file_column, *self._split_columns, *(self.boxes.columns if self.boxes else ())}
        taken |= {i for i, title in enumerate(table.header) if fold(title) == group}
        return find_tag_columns(table, taken, bool(self.boxes))

    def _read(self) -> Listing:
        table, problems = self.table, self.options.problems
        names = table.column(table.file_column)
        splits = self._row_splits or [""] * len(names)
        columns, flags = self._tag_columns()
        log_tag_columns(table, columns, flags)
        distinct = list(filter(None, dict.fromkeys(names)))
        finder = self.options.image_finder(distinct, table.file, split_name(table.file))
        entries: dict[str, Entry] = {}
        in_two_splits = set()
        parted = False
        for row, split in zip(tag_rows(table, columns, flags), splits, strict=True):
            place, cells, written, tags = row.place, row.cells, row.name, row.tags
            parted = parted or row.is_parted
            if row.fault:
                problems.refuse(f"{place} {row.fault}")
                continue
            if not (tags or flags) and self.boxes and self.boxes.has_area(cells):
                problems.refuse(f"{place} has a box and no class. Fill in the cell, or remove the row.")
                continue
            name, not_found = find_in_split(finder.find, written, split)
            if not_found and not (entries or table.header or is_image(written)):
                problems.warn(f"{place} names no image, so it is taken as a title: {quote_some(cells)}.")
                continue
            if name not in entries:
                entries[name] = Entry(finder.folder, name, name, place, [], not_found=not_found, split=split)
                self._add_fields(entries[name], cells)
            if entries[name].split != split:
                in_two_splits.add(name)
            if not row.is_absent:
                entries[name].annotations += [
                    self.boxes.annotation(t, cells, place) if self.boxes else Annotation(t) for t in tags
                ]
        if in_two_splits:
            problems.warn(
                f"{len(in_two_splits):,} photos have rows in two splits of {table.file}, such as "
                f"{min(in_two_splits)}. Each goes, with all its rows, to the split of its first."
            )
        if not (flags or parted or self.boxes):
            places = {fold(tag): entry.place for entry in reversed(entries.values()) for tag in entry.tags}
            if refusal := run_together(places):
                problems.refuse(refusal)
        if not self.options.as_written:
            complete_from_xml(list(entries.values()))
        return Listing(table.file, list(entries.values()), {table.header[i]: None for i in columns if flags})

    def _add_fields(self, entry: Entry, cells: list[str]) -> None:
        entry.fields = {title: cell for title, cell in zip(self.table.header, cells, strict=False) if title}
        if self.boxes:
            entry.is_normalized = self.boxes.is_normalized
            entry.size = stated_size(*(parse_number(cell_at(cells, i)) for i in self.boxes.photo_size))


def is_table_of_boxes(file: Path) -> bool:
    try:
        return is_image_table(file) and find_box_columns(read_table(file)) is not None
    except UserError:
        if file.suffix.lower() == ".txt":  # any note may name a photo
            return False
        raise
