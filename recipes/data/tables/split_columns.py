"""The columns of a table that say which rows are for training, and which for validation."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from .cells import cell_at, parse_flag, title_key
from .lists import Row
from .reader import Table
from .spellings import fold

ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_ALIASES = {  # in a table only: a file or folder of such a name is no split
    **dict.fromkeys(("dev", "eval", "evaluation", "validate", "holdout"), "val"),
    **dict.fromkeys(("publictest", "privatetest"), "test"),
}
_SPLIT = re.compile(r"(data|dataset|trainval|traintest)?(split|partition)(name)?")
_SET = re.compile(r"(data|sub|image)?set|stage|phase|usage")  # these may also be a series, or a life stage
_FLAG = re.compile(rf"(?:is|in|for)?({'|'.join(ROLES | _ALIASES)})(?:set|image|img)?")
_SHORT_FLAGS = {"": False, "t": True, "f": False}


def role_of(name: str) -> str | None:
    """What a split is for: ``val`` for ``valid``, ``val2017`` and ``cis_val``."""
    return next((ROLES[word] for word in reversed(re.findall("[a-z]+", name)) if word in ROLES), None)


def split_name(cell: str) -> str:
    """The split that a cell names, in lower case: ``val`` for ``Dev``."""
    return _ALIASES.get(fold(cell), fold(cell))


def is_split_title(title: str) -> bool:
    return bool(_SPLIT.fullmatch(title_key(title)) or _FLAG.fullmatch(title_key(title)))


@dataclass(frozen=True)
class SplitColumns:
    """Where a table gives each row's split. A column of names goes before columns of flags.

    Attributes:
        named: The column of splits' names.
        flags: The columns of flags, each with the split that it marks, in the order in which they count.
        role: Gives None for a name that is no split's.
    """

    file: Path
    header: Sequence[str]
    named: int | None
    flags: dict[int, str]
    role: Callable[[str], str | None] = role_of

    def __bool__(self) -> bool:
        return self.named is not None or bool(self.flags)

    def split_of(self, line: int, cells: Sequence[str]) -> str:
        """A row's split. One that no flag marks is in the split that has no column."""
        if self.named is not None:
            if not self.role(name := split_name(cell_at(cells, self.named))):
                raise UserError(
                    f"{self.file}, line {line} is in the split {name!r}. Write train, val or test.\n"
                    f"If {self.header[self.named]!r} does not part training from validation, "
                    "give that column another title."
                )
            return name
        for index, split in self.flags.items():
            if (is_marked := _is_marked(cell := cell_at(cells, index))) is None:
                raise UserError(
                    f"{self.file}, line {line} has {cell!r} under {self.header[index]!r}. "
                    "Write true or false."
                )
            if is_marked:
                return split
        return "val" if {"train", "trainval"} & set(self.flags.values()) else "train"

    def means_usable(self, sizes: Counter[str]) -> bool:
        """Whether a lone ``valid`` flag marks every row as worth using. One that marks most is refused."""
        titles = [self.header[index] for index in self.flags]
        if self.named is not None or list(map(title_key, titles)) not in (["valid"], ["isvalid"]):
            return False
        if 0 < 2 * sizes["train"] < sizes["val"]:
            raise UserError(
                f"{titles[0]!r} marks most rows of {self.file}, so it could mean validation, or usable.\n"
                "Call it validation for the first. "
                "For the second, remove it and the rows that it does not mark."
            )
        return not sizes["train"]


def list_split_columns(first: Row) -> SplitColumns:
    """Find a label list's split columns from its first entry. No column is a class, so titles decide."""
    header, cells = first.header, first.cells
    named = (
        i
        for i, title in enumerate(header)
        if _SPLIT.fullmatch(title)
        or ((_SET.fullmatch(title) or title in ("mode", "fold")) and split_name(cell_at(cells, i)) in ROLES)
    )
    flags = {
        i: split
        for i, split in _flag_titles(dict(enumerate(header))).items()
        if split_name(header[i]) not in ROLES or _is_marked(cell_at(cells, i)) is not None
    }
    return SplitColumns(first.file, header, next(named, None), flags, ROLES.get)


def table_splits(table: Table, group_by: str | None) -> tuple[list[int], list[str]]:
    """Find the split columns of a table whose other columns may be classes, so that all cells have a say.

    Returns:
        Those columns, and each row's split, or no splits if the columns part nothing.
    """
    width = len(table.header) or max(len(cells) for _, cells in table.rows)
    titles = {i: title_key(cell_at(table.header, i)) for i in range(width) if i != table.file_column}
    flags, group = _flag_columns(table, titles), group_by and title_key(group_by)
    likeliest = sorted(titles, key=lambda i: (not _SPLIT.fullmatch(titles[i]), not _SET.fullmatch(titles[i])))
    named = (i for i in likeliest if _names_splits(table, i, titles[i], titles[i] == group or bool(flags)))
    columns = SplitColumns(table.file, table.header, next(named, None), flags)
    splits = [columns.split_of(*row) for row in table.rows] if columns else []
    if columns.named is not None:
        return [columns.named, *flags], splits
    sizes = Counter(splits)
    return list(flags), [] if columns.means_usable(sizes) or len(sizes) < 2 else splits


def _is_marked(cell: str) -> bool | None:
    return _SHORT_FLAGS.get(cell.lower(), parse_flag(cell))


def _flag_titles(titles: dict[int, str]) -> dict[int, str]:
    """The split of each title such as ``is_valid``: validation first, and training last."""
    found = {i: ROLES[split_name(m[1])] for i, title in titles.items() if (m := _FLAG.fullmatch(title))}
    return dict(sorted(found.items(), key=lambda item: (item[1] != "val", item[1] != "test")))


def _names_splits(table: Table, index: int, title: str, may_be_numbered: bool) -> bool:
    cells = set(map(split_name, set(table.column(index))))
    if not (_SPLIT.fullmatch(title) or _SET.fullmatch(title)):
        cells -= {""} if table.header else set()
        return cells <= set(ROLES) and len({ROLES[cell] for cell in cells}) > 1
    if any(map(role_of, cells)):
        return True
    if may_be_numbered or cells <= {"", "x"} or len(cells) == 1:  # x marks a class of that name
        return False
    return bool(_SPLIT.fullmatch(title)) or (title.endswith("set") and cells <= {"0", "1", "2"})


def _flag_columns(table: Table, titles: dict[int, str]) -> dict[int, str]:
    """A bare ``train`` is a class, unless it marks just the rows that the other flags do not."""
    found = {
        i: split
        for i, split in _flag_titles(titles).items()
        if titles[i].startswith("is") or None not in map(_is_marked, set(table.column(i)))
    }
    for index in [i for i in found if titles[i] in ("train", "istrain")]:
        rows = zip(*(table.column(i) for i in found), strict=True)
        if len(found) > 1 and all(sum(bool(_is_marked(cell)) for cell in row) == 1 for row in rows):
            continue
        if titles[index] == "train" or len(found) > 1:
            del found[index]
        elif alike := [t for i, t in enumerate(table.header) if i != index and re.match("(?i)is[_ ]", t)]:
            raise UserError(
                f"{table.header[index]!r} in {table.file} could mark the training rows, or a class as "
                f"{alike[0]!r} may.\nCall it is_training for the first, or train for the second."
            )
    return found
