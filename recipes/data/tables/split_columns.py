"""The column of a table that says which rows are for training, and which for validation."""

import re
from dataclasses import dataclass

from ...errors import UserError
from ...wsddn.annotations.entries import plain
from ...wsddn.annotations.splits import ROLES, role_of
from .reader import Table, bare, flag

_SPLIT = re.compile(r"(data|dataset|trainval|traintest)?(split|partition)(name)?")
_SET = re.compile(r"(data|sub|image)?set|stage|phase|usage")  # these may also be a series, or a life stage
_FLAG = re.compile(rf"(?:is|in|for)?({'|'.join(ROLES)})(?:set|image|img)?")
_ALIASES = dict.fromkeys(("dev", "eval", "evaluation", "validate", "holdout"), "val")


@dataclass(frozen=True)
class SplitColumn:
    """The ``columns`` that name the splits, and each row's split. No ``names`` if they part nothing."""

    columns: list[int]
    names: list[str]


def find_split_column(table: Table, group_by: str | None) -> SplitColumn:
    """Names go before flags, and a column with a split's title before one that only holds splits' names."""
    width = len(table.header) or max(len(cells) for _, cells in table.rows)
    titles = {i: bare(table.header[i]) if table.header else "" for i in range(width)}
    del titles[table.file_column]
    flags = _flag_columns(table, titles)
    for index in sorted(
        titles, key=lambda i: (not _SPLIT.fullmatch(titles[i]), not _SET.fullmatch(titles[i]))
    ):
        is_group = group_by is not None and titles[index] == bare(group_by)
        if _names_splits(table, index, titles[index], may_be_numbered=is_group or bool(flags)):
            names = list(map(_name, table.column(index)))
            if (row := next((row for row, name in enumerate(names) if not role_of(name)), None)) is not None:
                raise UserError(
                    f"{table.file}, line {table.rows[row][0]} is in the split {names[row]!r}. "
                    f"Write train, val or test.\nIf {table.header[index]!r} does not part training from "
                    "validation, give that column another title."
                )
            return SplitColumn([index, *flags], names)
    names = _flagged_splits(table, flags) if flags else []
    return SplitColumn(list(flags), names if len(set(names)) > 1 else [])


def _name(cell: str) -> str:
    return _ALIASES.get(plain(cell), plain(cell))


def _names_splits(table: Table, index: int, title: str, may_be_numbered: bool) -> bool:
    cells = set(map(_name, set(table.column(index))))
    if not (_SPLIT.fullmatch(title) or _SET.fullmatch(title)):
        cells -= {""} if table.header else set()
        return cells <= set(ROLES) and len({ROLES[cell] for cell in cells}) > 1
    if any(map(role_of, cells)):
        return True
    if may_be_numbered or cells <= {"", "x"} or len(cells) == 1:  # x marks a class of that name
        return False
    return bool(_SPLIT.fullmatch(title)) or (title.endswith("set") and cells <= {"0", "1", "2"})


def _flag_columns(table: Table, titles: dict[int, str]) -> dict[int, str]:
    """Each one's split. A bare ``train`` is a class, unless it marks just the rows that the others do not."""
    found = {i: ROLES[match[1]] for i, title in titles.items() if (match := _FLAG.fullmatch(title))}
    found = {
        i: role
        for i, role in found.items()
        if titles[i].startswith("is") or all(flag(cell) is not None for cell in set(table.column(i)) - {""})
    }
    for index in [i for i in found if titles[i] in ("train", "istrain")]:
        rows = zip(*(table.column(i) for i in found), strict=True)
        if len(found) > 1 and all(sum(bool(flag(cell)) for cell in row) == 1 for row in rows):
            continue
        if titles[index] == "train" or len(found) > 1:
            del found[index]
        elif alike := [t for i, t in enumerate(table.header) if i != index and re.match("(?i)is[_ ]", t)]:
            raise UserError(
                f"{table.header[index]!r} in {table.file} could mark the training rows, or a class as "
                f"{alike[0]!r} may.\nCall it is_training for the first, or train for the second."
            )
    return found


def _flagged_splits(table: Table, flags: dict[int, str]) -> list[str]:
    """A row that no column marks is in the split that has none."""
    names = ["val" if "train" in flags.values() else "train"] * len(table.rows)
    for index in sorted(flags, key=lambda i: flags[i] == "val"):
        for row, cell in enumerate(table.column(index)):
            if cell and flag(cell) is None:
                raise UserError(
                    f"{table.file}, line {table.rows[row][0]} has {cell!r} under {table.header[index]!r}. "
                    "Write true or false."
                )
            if flag(cell):
                names[row] = flags[index]
    doubtful = [table.header[i] for i in flags if bare(table.header[i]) in ("valid", "isvalid")]
    if len(flags) == 1 and doubtful and 0 < 2 * names.count("train") < names.count("val"):
        raise UserError(
            f"{doubtful[0]!r} marks most rows of {table.file}, so it could mean validation, or usable.\n"
            "Call it validation for the first. For the second, remove it and the rows that it does not mark."
        )
    return names
