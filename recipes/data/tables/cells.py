"""Parse one cell of a table: a column's title, an image's name, a number or a flag."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

from fulgurite.data.images.formats import IMAGE_SUFFIXES

from .spellings import fold

_YES = {"true", "yes", "y", "x", "✓", "✔"}
_NO = {"false", "no", "n"}


def cell_at(cells: Sequence[str], index: int | None) -> str:
    """Empty where the table has no such column, or the row ends before it."""
    return cells[index] if index is not None and index < len(cells) else ""


def title_key(title: str) -> str:
    """A column's title in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", fold(title))


def is_image(name: str) -> bool:
    """Whether the name ends in an image suffix."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def whole_number(text: str) -> int | None:
    """The value of ``7``, ``007``, ``7.0`` or ``7.0e+00``; None for a negative, a fraction or a word."""
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d+(\.\d+)?([eE]\+\d+)?", text) and float(text).is_integer():
        return int(float(text))
    return None


def parse_number(cell: str) -> float:
    """A number with a decimal point or comma. NaN for anything else."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


@lru_cache(maxsize=256)
def parse_flag(cell: str) -> bool | None:
    """Whether the cell says yes or no. None if it is empty, or says something else."""
    if cell.lower() in _YES or parse_number(cell) == 1:
        return True
    return False if cell.lower() in _NO or parse_number(cell) in (0, -1) else None
