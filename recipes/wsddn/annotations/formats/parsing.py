"""Parse users' JSON and XML files, and tell their formats apart without parsing them."""

import json
import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from ....data.tables.reader import open_bytes
from ....errors import UserError

Record = dict[str, Any]
MAX_JSON_BYTES = 2 * 2**30


def holds(file: Path, *patterns: bytes, within: int | None = None) -> bool:
    """Whether each pattern is in the file, or in its first bytes. So one that is cut short is still known."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return all(re.compile(each).search(text, 0, within or len(text)) for each in patterns)
    except (OSError, ValueError):
        return False


def json_starts_with(file: Path, brackets: bytes) -> bool:
    return holds(file, rb"\A(\xef\xbb\xbf)?\s*" + brackets, within=1024)


def parse_json(file: Path, object_hook: Callable[[Record], Record] | None = None) -> Any:
    try:
        with open_bytes(file, MAX_JSON_BYTES) as stream:
            return json.load(stream, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno}, column {error.colno}: {error.msg}.\n"
            "Repair the JSON there, or export it again if it is cut short."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not JSON in UTF-8: {str(error)[:200]}. Export it again.") from None


def parse_xml(file: Path, max_bytes: int) -> Element:
    """The tree, with names in lower case. Expat is called directly, to stop at the first entity."""

    def refuse_entity(*_: object) -> None:
        raise UserError(f"{file}, line {parser.CurrentLineNumber} declares an entity. Remove the DOCTYPE.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, values: builder.start(tag.rpartition(":")[2].lower(), values)
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        with open_bytes(file, max_bytes) as stream:
            parser.Parse(stream.read(), True)
    except expat.ExpatError as error:
        raise UserError(
            f"{file}, line {error.lineno}, column {error.offset + 1}: {expat.ErrorString(error.code)}.\n"
            "Repair the XML there (it is UTF-8, with & written as &amp;), or export the file again."
        ) from None
    except (ValueError, LookupError) as error:
        raise UserError(f"{file}, line 1: {error}. Save it as UTF-8.") from None
    return builder.close()


def as_number(value: object) -> float:
    """A number that may be written as text. NaN for anything else."""
    try:
        return float(value) if isinstance(value, str | int | float) else float("nan")
    except (ValueError, OverflowError):
        return float("nan")


def as_label(value: object) -> str:
    """A name that may be written as a number. Empty for anything else."""
    return str(value).strip() if isinstance(value, str | int) else ""
