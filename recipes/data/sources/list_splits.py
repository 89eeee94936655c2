"""The column of a label list that says which rows are for training, and which for validation.

Where a split is named by a path, the rows of one split of ``list.csv`` go by ``list.csv#train``.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..tables.lists import Row

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "holdout"), "val"),
    **dict.fromkeys(("test", "testing", "publictest", "privatetest"), "test"),
}
_SURE_TITLE = re.compile(r"(data|dataset)?(split|partition)(name)?")
_FLAG_TITLE = re.compile(rf"(?:is|in|for)?({'|'.join(_SPLITS)})(?:set|image|img)?")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x"), True)
_FLAGS |= dict.fromkeys(("", "0", "0.0", "false", "f", "no", "n"), False)


def part_of(file: Path, split: str) -> Path:
    return file.with_name(f"{file.name}#{split}")


def file_and_split(source: Path) -> tuple[Path, str | None]:
    """The inverse of ``part_of``. The split is None for a whole file."""
    name, _, split = source.name.rpartition("#")
    return (
        (source.with_name(name), split)
        if name and split in _SPLITS and not source.exists()
        else (source, None)
    )


def are_of_one_list(first: Path | None, second: Path | None) -> bool:
    return bool(
        first and second and first != second and file_and_split(first)[0] == file_and_split(second)[0]
    )


def may_mean_usable(row: Row) -> str | None:
    """The title of the only column of flags, if it is one that can also mark the rows worth using."""
    flags = list(_find_columns(row.others)[1])
    return flags[0] if flags in (["valid"], ["isvalid"]) else None


def is_split_title(title: str) -> bool:
    title = re.sub(r"[\W_]", "", title).lower()
    return bool(_SURE_TITLE.fullmatch(title) or _FLAG_TITLE.fullmatch(title))


def with_splits(rows: Iterable[Row]) -> Iterator[tuple[Row, str | None]]:
    """Each row with ``train``, ``val`` or ``test``, or with None if the list has no such column."""
    named: str | None = None
    flags: dict[str, str] | None = None
    for row in rows:
        if row.others and flags is None:
            named, flags = _find_columns(row.others)
        if named:
            if (cell := row.others.get(named, "")).lower() not in _SPLITS:
                raise row.error(
                    f"The split is {cell!r}. Write train, val or test.\n"
                    f"If {named!r} does not part training from validation, give that column another title."
                )
            yield row, _SPLITS[cell.lower()]
        else:
            yield row, _flagged(row, flags) if flags else None


def _find_columns(cells: dict[str, str]) -> tuple[str | None, dict[str, str]]:
    """From the first row: the column of splits' names, or else those of flags with their splits."""
    for title, cell in cells.items():
        may_be = title in ("set", "subset", "dataset", "stage", "phase", "usage", "mode", "fold")
        if _SURE_TITLE.fullmatch(title) or (may_be and cell.lower() in _SPLITS):
            return title, {}
    titles = filter(None, map(_FLAG_TITLE.fullmatch, cells))
    flags = (title for title in titles if title[0] != title[1] or cells[title[0]].lower() in _FLAGS)
    return None, {title[0]: _SPLITS[title[1]] for title in flags}


def _flagged(row: Row, flags: dict[str, str]) -> str:
    """A row that no column marks is in the split that has none."""
    for title, split in sorted(flags.items(), key=lambda flag: flag[1] == "train"):
        if (cell := row.others.get(title, "")).lower() not in _FLAGS:
            raise row.error(f"It has {cell!r} in the column of its split. Write true or false.")
        if _FLAGS[cell.lower()]:
            return split
    return "val" if "train" in flags.values() else "train"
