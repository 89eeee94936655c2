"""Read the rows of a CSV of images and tags, once its columns are known."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .cells import cell_at, is_image, parse_flag, parse_number
from .reader import ANY_DELIMITER, Table
from .split_columns import ROLES, role_of
from .tag_columns import tags_in

Found = tuple[str, str | None]  # an image's path, and what is wrong if there is not exactly one


class TagRow(NamedTuple):
    """One row.

    Attributes:
        place: The file and the line, for messages.
        name: Its image, as it is written.
        fault: What is wrong with it, in words that follow ``place``.
        is_absent: Its tags were looked for and are not there, for which Open Images gives the confidence 0.
        is_parted: One of its cells has a separator between tags.
    """

    place: str
    cells: list[str]
    name: str
    tags: list[str]
    fault: str | None
    is_absent: bool
    is_parted: bool


def tag_rows(table: Table, columns: Sequence[int], flags: bool) -> Iterator[TagRow]:
    """``columns`` and ``flags`` are as ``find_tag_columns`` gives them."""
    confidence = None if flags else table.find_column("conf(idence)?|(is)?present|presence")
    for line, cells in table.rows:
        name, chosen = cell_at(cells, table.file_column), {i: cells[i] for i in columns if i < len(cells)}
        if flags:
            tags = [table.header[i] for i, cell in chosen.items() if parse_flag(cell)]
        else:
            tags = [tag for cell in chosen.values() for tag in tags_in(cell)]
        sure = cell_at(cells, confidence)
        yield TagRow(
            *(f"{table.file}, line {line}", cells, name, tags, _fault(table, cells, name, tags, columns)),
            is_absent=parse_flag(sure) is False or parse_number(sure) < 0.5,
            is_parted=not flags and any(map(ANY_DELIMITER.search, chosen.values())),
        )


def find_in_split(find: Callable[[str], Found], written: str, split: str) -> Found:
    """The folders of two splits may each have a photo of this name."""
    found = find(written)
    if not (found[1] and split):
        return found
    folders = [split, *(name for name, role in ROLES.items() if role == role_of(split))]
    return next((own for folder in folders if not (own := find(f"{folder}/{written}"))[1]), found)


def run_together(places: Mapping[str, str]) -> str | None:
    """The words that refuse tags which lack their separators. ``places`` has each folded tag's first.

    ``traffic light`` is one tag. ``cat dog`` is not, if its words also stand alone or mix freely.
    """
    words = {tag: parts for tag in places if len(parts := re.split(r"[\s/+&]+", tag)) > 1}
    mix_freely = len(words) > len({word for parts in words.values() for word in parts})
    for tag, parts in words.items():
        if mix_freely or all(part in places for part in parts):
            return (
                f"{places[tag]} has {tag!r}, which could be one tag or several.\n"
                f"Part tags with semicolons, as in {';'.join(parts)!r}. If it is one, write {tag + ';'!r}."
            )
    return None


def _fault(table: Table, cells: list[str], name: str, tags: list[str], columns: Sequence[int]) -> str | None:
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
