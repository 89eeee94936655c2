"""Read YOLO's files: a text file of boxes for each photo, and the names of the classes that they number."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fulgurite.data.lfs import is_lfs_pointer

from ....data.sources.listing import visible_entries
from ....data.tables.cells import parse_number, whole_number
from ....data.tables.reader import open_text, read_lines
from ....errors import UserError, quote_some
from ..entries import Annotation, Box, Entry, Problems
from .parsing import holds
from .shapes import around

MAX_BYTES = 16 * 2**20
_MAX_YAML_BYTES = 2**20
_NAMES_FILE = re.compile(r"(?i)_?(classes|class_names|labels|labelmap)\.txt|.+\.names|_darknet\.labels")
_ROW = rb"(?m)^(\xef\xbb\xbf)?[ \t]*\d+(\.0*)?([ \t,;]+[-+]?[\d.]+([eE][-+]?\d+)?){4}"
_FORM = "A row is a class's number, then the centre's x and y, the width and the height, from 0 to 1."


@dataclass(frozen=True)
class Classes:
    """The ``names`` of the classes' numbers, and the ``file`` that gives them, if any does.

    With ``has_keypoints``, the numbers after a row's box are no polygon.
    """

    names: dict[int, str]
    file: Path | None = None
    has_keypoints: bool = False


def is_label_file(file: Path) -> bool:
    """Whether it has a row of boxes. An empty one could be anything."""
    is_text = file.suffix.lower() == ".txt" and not is_names_file(file)
    return is_text and (holds(file, _ROW, within=4096) or is_lfs_pointer(file))


def is_names_file(file: Path) -> bool:
    return bool(_NAMES_FILE.fullmatch(file.name))


def yaml_files(folder: Path) -> list[Path]:
    """The files in ``folder`` that describe a set: ``data.yaml``, or else all that name classes."""
    files = [Path(e) for e in visible_entries(folder) if e.name.lower().endswith((".yaml", ".yml"))]
    files = [file for file in files if holds(file, rb"""(?m)(^|[{,\xbf])\s*["']?names["']?\s*:""")]
    return [file for file in files if file.stem.lower() == "data"][:1] or files


def read_yaml(file: Path) -> dict[str, Any]:
    """All values stay text, so that a class called ``no`` or ``010`` keeps its name."""
    try:
        with open_text(file, _MAX_YAML_BYTES) as stream:
            content = yaml.load(stream, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{file} is not YAML: {cause}\nRepair it there.") from None
    if not isinstance(content, dict) or not content.get("names"):
        raise UserError(f"{file} has no names, as YOLO's data.yaml does. Add them, as in names: [cat, dog].")
    return content


def classes_in_yaml(file: Path, content: dict[str, Any]) -> Classes:
    names = content["names"]
    if isinstance(names, str) and is_names_file(file.parent / names):
        return _listed_classes(file.parent / names)
    items = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(
        str(key).isdecimal() and len(str(key)) < 10 and isinstance(name, str) and name.strip()
        for key, name in items
    ):
        raise UserError(f"{file} has names that are not a list, nor numbered. Write names: [cat, dog].")
    return Classes({int(key): name.strip() for key, name in items}, file, "kpt_shape" in content)


def classes_near(folder: Path) -> Classes:
    """Those of the nearest ``data.yaml``, ``classes.txt`` or ``.names``, in ``folder`` or just above it."""
    for place in (folder, *folder.parents[:2]):
        try:
            yamls, lists = yaml_files(place), [Path(e) for e in visible_entries(place)]
        except UserError:  # a folder above the set need not be readable
            break
        found = [classes_in_yaml(file, read_yaml(file)) for file in yamls]
        found = found or [_listed_classes(file) for file in lists if is_names_file(file)]
        if any(each.names != found[0].names for each in found):
            files = quote_some([each.file.name for each in found if each.file])
            raise UserError(f"{place} has several lists of classes that differ: {files}. Keep one there.")
        if found:
            return found[0]
    return Classes({})


def _listed_classes(file: Path) -> Classes:
    """A name a line. Darknet counts an empty line, and others do not, so one among the names is refused."""
    text = "".join(read_lines(file, MAX_BYTES)).rstrip()
    names = [line.strip() for line in text.split("\n")]
    if "" in names:
        raise UserError(f"{file}, line {names.index('') + 1} is empty. Write a class on each line, in order.")
    return Classes(dict(enumerate(names)), file)


def read_label_file(file: Path, folder: Path, classes: Classes, problems: Problems) -> Entry:
    """The entry that ``file`` describes, named by its stem from ``folder``."""
    stem = file.relative_to(folder).with_suffix("").as_posix()
    annotations = []
    try:
        for place, cells in _rows(file):
            annotations.append(_read_row(cells, place, classes))
    except UserError as error:
        problems.refuse(str(error))
    return Entry(folder, stem, stem, str(file), annotations, is_normalized=True)


def _rows(file: Path) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(read_lines(file, MAX_BYTES), start=1):
        text = line.partition("#")[0]
        # Among spaces or semicolons, a comma within a number is a decimal comma.
        cells = [cell.strip(",") for cell in text.replace(";", " ").split()]
        if cells := list(filter(None, text.strip().split(",") if len(cells) == 1 else cells)):
            yield f"{file}, line {number}", cells


def _read_row(cells: list[str], place: str, classes: Classes) -> Annotation:
    number, values = whole_number(cells[0][:20]), list(map(parse_number, cells[1:]))
    box = _box(values[:4] if classes.has_keypoints else values)
    if number is None or box is None or any(map(math.isnan, values)):
        raise UserError(f"{place} is {' '.join(cells)[:100]!r}.\n{_FORM} Or it is a polygon's x and y pairs.")
    if min(values[:4]) >= 0 and max(values[:4]) > 2:
        raise UserError(f"{place} has {max(values[:4]):g}, which seems to be in pixels.\n{_FORM}")
    if classes.file and number not in classes.names:
        raise UserError(
            f"{place} has the class {number}, but {classes.file} names only {min(classes.names)} to "
            f"{max(classes.names)}.\nCorrect the number, or add the class there."
        )
    return Annotation(classes.names.get(number, str(number)), box, place=place)


def _box(values: list[float]) -> Box | None:
    if len(values) in (4, 5):  # a fifth is a score, or a track's id
        x, y, width, height = values[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if len(values) >= 6 and len(values) % 2 == 0:
        return around(list(zip(values[::2], values[1::2], strict=True)))
    return None
