"""Find the columns of a CSV that hold the tags: as text, or as a flag for each class."""

import logging
import re
from collections.abc import Collection

from ...errors import UnlabelledError, UserError, quote_some
from .cells import cell_at, parse_flag, title_key
from .reader import ANY_DELIMITER, Table
from .spellings import fold

log = logging.getLogger(__name__)

FORM = "Each row needs an image and its tags, parted by commas, semicolons or tabs, such as: 001.jpg,cat,dog"

_TAGS = re.compile(r"(?:image|photo)?(tag|label|class|categor|species|keyword)(?:s|es|y|ies)?(names?)?\d*")
_BOOKKEEPING = re.compile(
    r"|unnamed\d*|(image|img|photo|file|row|camera|site|location)id|id|index|width|height|count|[xy](min|max)"
    r"|k?fold|confidence|(is)?(verified|reviewed|label+ed|annotated|difficult|groupof)|iscrowd"
)
_ALSO_A_CLASS = ("id", "index", "count", "fold")  # a card, a finger, a crease
_SELDOM_A_CLASS = re.compile(  # but a date is also a fruit
    r"(image|img|photo|file|row)?(index|name|path|url|width|height|size)|camera|site|location|folder|split"
    r"|(sub)?set|date|time|datetime|timestamp|notes?|comments?|(is)?(occluded|truncated|depiction|inside)"
    r"|conf|(is)?present|presence"
)
_NUMBER = re.compile(r"[-+]?\d[-\d.,:/ T]*")


def tags_in(cell: str) -> list[str]:
    """Split a cell into its tags."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):  # a list, as pandas writes one
        return [tag for part in ANY_DELIMITER.split(cell[1:-1]) if (tag := part.strip(" '\""))]
    return [tag for part in ANY_DELIMITER.split(cell) if (tag := part.strip())]


def find_tag_columns(table: Table, taken: Collection[int], row_per_object: bool) -> tuple[list[int], bool]:
    """The columns, and whether each is a class whose cells say yes or no.

    Args:
        taken: Columns that hold something else.
        row_per_object: Whether the table has boxes, so that flags describe a row's object.
    """
    width = max(len(cells) for _, cells in table.rows)
    if not table.header:
        return _untitled_columns(table, [i for i in range(width) if i not in taken]), False
    titles = {i: title_key(title) for i, title in enumerate(table.header) if i not in taken}
    unclear = [i for i, title in titles.items() if title in _ALSO_A_CLASS]
    marked = [i for i in unclear if _holds_flags(table, i) and _has_words(table, i)]  # x or yes is no number
    titles = {i: title for i, title in titles.items() if not _BOOKKEEPING.fullmatch(title)}
    columns, flags = _titled_tag_columns(table, titles), False
    if not columns:
        columns, flags = _columns_by_content(table, titles)
    elif not row_per_object and _gives_way_to_flags(table, columns, titles):
        columns, flags = [i for i in titles if _is_a_class(table, i)], True
    if flags:
        columns = sorted(columns + marked)
    if not flags:  # tags run on into the columns that have no title
        following = range(columns[-1] + 1, width)
        end = next((i for i in following if i < len(table.header) and table.header[i]), width)
        columns += range(columns[-1] + 1, end)
    return columns, flags


def log_tag_columns(table: Table, columns: list[int], flags: bool) -> None:
    if not table.header:
        log.info("%s has no header, so every cell beside an image is a tag.", table.file.name)
        return
    used = quote_some([title for i in columns if (title := cell_at(table.header, i))])
    log.info("The %s in %s: %s.", "classes' columns" if flags else "tags' columns", table.file.name, used)


def _has_words(table: Table, index: int) -> bool:
    return not all(map(_NUMBER.fullmatch, filter(None, table.column(index))))


def _untitled_columns(table: Table, free: list[int]) -> list[int]:
    columns = [i for i in free if any(table.column(i))]
    if not columns:
        raise UnlabelledError(f"{table.file} has one column.\n{FORM}")
    for index in columns:
        cells = filter(None, table.column(index))
        if len(columns) > 1 and all(_NUMBER.fullmatch(c) or parse_flag(c) is not None for c in cells):
            raise UserError(
                f"{table.file} has no header, and column {index + 1} holds numbers or flags.\n"
                "Add a first row that calls the images' column file, and the others tags or by their class."
            )
    return columns


def _titled_tag_columns(table: Table, titles: dict[int, str]) -> list[int]:
    """Such as tag1 and tag2. Of a label's number and its name, the name."""
    kinds = {i: match[1] for i, title in titles.items() if (match := _TAGS.fullmatch(title))}
    columns = [i for i in kinds if _has_words(table, i)] or list(kinds)
    if len({kinds[i] for i in columns}) > 1:
        if tags := [i for i in columns if kinds[i] == "tag"]:
            return tags
        raise _which_column(table, columns)
    is_a_class_each = len(columns) > 1 and all(set(table.column(i)) <= {"0", "1"} for i in columns)
    return [] if is_a_class_each else columns


def _gives_way_to_flags(table: Table, columns: list[int], titles: dict[int, str]) -> bool:
    """Whether the classes are the columns of flags, though others are titled as tags. If unclear, it asks."""
    flags = [
        i
        for i, title in titles.items()
        if i not in columns and not _SELDOM_A_CLASS.fullmatch(title) and _holds_flags(table, i)
    ]
    if not flags:
        return False
    tags = {fold(tag) for i in columns for cell in set(table.column(i)) for tag in tags_in(cell)}
    if tags <= {"x", *(fold(table.header[i]) for i in flags)}:  # it repeats them, or is a class itself
        return True
    title = titles[columns[0]]
    if re.fullmatch(r"tags|tags?\d+", title) or (len(flags) == 1 and "categor" not in title):
        return False
    named = table.header[columns[0]]
    raise UserError(
        f"{table.file} could have its tags under {named!r}, or a class in each of "
        f"{quote_some([table.header[i] for i in flags])}.\n"
        "For the first, call that column tags. For the second, remove it or give it another title."
    )


def _columns_by_content(table: Table, titles: dict[int, str]) -> tuple[list[int], bool]:
    """The tags' columns, and whether they hold flags."""
    flags = [i for i in titles if _is_a_class(table, i)]
    likely = [i for i, title in titles.items() if not _SELDOM_A_CLASS.fullmatch(title)]
    texts = [i for i in likely if i not in flags and any(table.column(i))]
    if not flags and not texts:
        raise UnlabelledError(f"{table.file} has no column of tags, only {quote_some(table.header)}.\n{FORM}")
    if len(flags) < 2 and len(flags + texts) > 1:
        raise _which_column(table, sorted(flags + texts))
    return flags or texts, bool(flags)


def _which_column(table: Table, columns: list[int]) -> UserError:
    return UserError(
        f"{table.file} could have its tags in any of {quote_some([table.header[i] for i in columns])}.\n"
        "Call the right one tags, or several tag1, tag2 and so on; or remove the other columns."
    )


def _holds_flags(table: Table, index: int) -> bool:
    cells = set(table.column(index)) - {""}
    return bool(cells) and all(parse_flag(cell) is not None for cell in cells)


def _is_a_class(table: Table, index: int) -> bool:
    """A column that nearly says yes or no is refused: leaving it out would lose a class."""
    cells = table.column(index)
    odd = [row for row, cell in enumerate(cells) if cell and parse_flag(cell) is None]
    if _SELDOM_A_CLASS.fullmatch(title_key(table.header[index])):
        numbered = odd or all(map(parse_flag, cells))  # as cameras are, if only from 1 to 1
        if numbered and not any(parse_flag(cell) and not _NUMBER.fullmatch(cell) for cell in set(cells)):
            return False
    counts = any(map(_is_zero, set(cells))) and all(cells[row].removesuffix(".0").isdecimal() for row in odd)
    if odd and (counts or 2 * len(odd) <= sum(map(bool, cells))):
        raise UserError(
            f"{table.file}, line {table.rows[odd[0]][0]} has {cells[odd[0]]!r} "
            f"under {table.header[index]!r}.\nWrite 0 or 1 if that column is a class. "
            "If it holds the tags, call it tags; or else remove it."
        )
    return not odd and any(cells)


def _is_zero(cell: str) -> bool:
    return cell.startswith("0") and parse_flag(cell) is False
