"""Read a CSV of files and tags, with boxes or without."""

import re
from functools import cache, partial
from pathlib import Path

from ....data.tables.cells import cell_at, is_image, parse_flag, parse_number
from ....data.tables.reader import ANY_DELIMITER, Table, is_image_table, read_table
from ....data.tables.spellings import fold
from ....data.tables.split_columns import ROLES, role_of, table_splits
from ....errors import UserError, quote_some
from ..entries import Annotation, Entry, Listing, Reader, ReadOptions, split_name, stated_size
from ..names import AsWritten, PhotoFinder
from .box_columns import find_box_columns
from .tag_columns import FORM, find_tag_columns, tags_in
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
        self._confidence = self.table.find_column("conf(idence)?|(is)?present|presence")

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
        distinct = list(filter(None, dict.fromkeys(names)))
        finder = self.options.image_finder(distinct, table.file, split_name(table.file))
        entries: dict[str, Entry] = {}
        in_two_splits = set()
        parted = False
        for (line, cells), written, split in zip(table.rows, names, splits, strict=True):
            place = f"{table.file}, line {line}"
            chosen = {i: cells[i] for i in columns if i < len(cells)}
            if flags:
                tags = [table.header[i] for i, cell in chosen.items() if parse_flag(cell)]
            else:
                tags = [tag for cell in chosen.values() for tag in tags_in(cell)]
                parted = parted or any(map(ANY_DELIMITER.search, chosen.values()))
            if fault := _fault(table, cells, written, tags, columns):
                problems.refuse(f"{place} {fault}")
                continue
            if not (tags or flags) and self.boxes and self.boxes.has_area(cells):
                problems.refuse(f"{place} has a box and no class. Fill in the cell, or remove the row.")
                continue
            name, not_found = _find(finder, written, split)
            if not_found and not (entries or table.header or is_image(written)):
                problems.warn(f"{place} names no image, so it is taken as a title: {quote_some(cells)}.")
                continue
            if name not in entries:
                entries[name] = Entry(finder.folder, name, name, place, [], not_found=not_found, split=split)
                self._add_fields(entries[name], cells)
            if entries[name].split != split:
                in_two_splits.add(name)
            if flags or not _says_absent(cell_at(cells, self._confidence)):
                entries[name].annotations += [
                    self.boxes.annotation(t, cells, place) if self.boxes else Annotation(t) for t in tags
                ]
        if in_two_splits:
            problems.warn(
                f"{len(in_two_splits):,} photos have rows in two splits of {table.file}, such as "
                f"{min(in_two_splits)}. Each goes, with all its rows, to the split of its first."
            )
        if not (flags or parted or self.boxes):
            _refuse_run_together(list(entries.values()), self.options)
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


def _find(finder: PhotoFinder | AsWritten, written: str, split: str) -> tuple[str, str | None]:
    """The folders of two splits may each have a photo of this name."""
    found = finder.find(written)
    if not (found[1] and split):
        return found
    folders = [split, *(name for name, role in ROLES.items() if role == role_of(split))]
    return next((own for folder in folders if not (own := finder.find(f"{folder}/{written}"))[1]), found)


def _says_absent(confidence: str) -> bool:
    """Open Images gives 0 to a class that was looked for and is not there."""
    return parse_flag(confidence) is False or parse_number(confidence) < 0.5


def _fault(table: Table, cells: list[str], name: str, tags: list[str], columns: list[int]) -> str | None:
    if not name:
        return "names no image. Fill in the cell, or remove the row."
    if table.header and len(cells) > max(len(table.header), columns[-1] + 1):
        return (
            f"has {len(cells)} cells, and the header {len(table.header)}.\n"
            "Put quotes around a cell that holds several tags, or give every column a title."
        )
    if any(re.match(r'\[?\{"\w+":', cells[i]) for i in columns if i < len(cells)):
        return "has JSON in place of tags, as Label Studio's CSV does. Export the project as JSON."
    if images := list(filter(is_image, tags)):
        return f"has the image {images[0]!r} among its tags. Give each photo a row, and check the quotes."
    return None


def _refuse_run_together(entries: list[Entry], options: ReadOptions) -> None:
    """``traffic light`` is one tag. ``cat dog`` is not, if its words also stand alone or mix freely."""
    places = {fold(tag): entry.place for entry in reversed(entries) for tag in entry.tags}
    words = {tag: parts for tag in places if len(parts := re.split(r"[\s/+&]+", tag)) > 1}
    mix_freely = len(words) > len({word for parts in words.values() for word in parts})
    for tag, parts in words.items():
        if mix_freely or all(part in places for part in parts):
            return options.problems.refuse(
                f"{places[tag]} has {tag!r}, which could be one tag or several.\n"
                f"Part tags with semicolons, as in {';'.join(parts)!r}. If it is one, write {tag + ';'!r}."
            )
