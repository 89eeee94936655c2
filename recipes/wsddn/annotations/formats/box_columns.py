"""Find and read the box columns of a CSV that has a row for each object."""

import math
from dataclasses import dataclass

from ....data.tables.cells import cell_at, parse_flag, parse_number
from ....data.tables.reader import Table
from ..entries import NOT_A_BOX, Annotation, Box

_BOX = "(?:b?box|bndbox)"
_CORNERS = (  # their titles, and the number of the first pixel
    (("xmin", "ymin", "xmax", "ymax"), 1),  # copied from VOC's XML
    (("x1", "y1", "x2", "y2"), 0),
    (("left", "top", "right", "bottom"), 0),
)
_CORNER_AND_SIZE = (f"{_BOX}(x|left|xmin)", f"{_BOX}(y|top|ymin)", f"{_BOX}w(idth)?", f"{_BOX}h(eight)?")


@dataclass(frozen=True)
class BoxColumns:
    """Where a table has its boxes.

    Attributes:
        columns: Those of x1, y1, and of x2, y2 or else the width and height.
        has_size: Whether the last two are the width and height.
        is_normalized: Whether they run from 0 to 1, as Open Images' do.
        origin: The number of the first pixel.
        difficult, crowd: The columns of these flags.
        photo_size: The columns of the photo's height and width.
    """

    columns: list[int]
    has_size: bool
    is_normalized: bool
    origin: int
    difficult: int | None
    crowd: int | None
    photo_size: tuple[int | None, int | None]

    def annotation(self, name: str, cells: list[str], place: str) -> Annotation:
        difficult, crowd = (bool(parse_flag(cell_at(cells, i))) for i in (self.difficult, self.crowd))
        return Annotation(name, self._box([cell_at(cells, i) for i in self.columns]), difficult, crowd, place)

    def has_area(self, cells: list[str]) -> bool:
        """An empty scene's row may have zeros for a box."""
        x1, y1, x2, y2 = self._box([cell_at(cells, i) for i in self.columns]) or NOT_A_BOX
        return min(x2 - x1, y2 - y1) > self.origin

    def _box(self, cells: list[str]) -> Box | None:
        if not any(cells):
            return None
        x1, y1, x2, y2 = values = list(map(parse_number, cells))
        if any(map(math.isnan, values)):
            return NOT_A_BOX
        return (x1, y1, x1 + x2, y1 + y2) if self.has_size else (x1 - self.origin, y1 - self.origin, x2, y2)


def find_box_columns(table: Table) -> BoxColumns | None:
    """The four columns of a box, if any. A bare x and y may be corner or centre, and are not read."""
    forms = [([f"{_BOX}?{title}" for title in titles], origin, False) for titles, origin in _CORNERS]
    for patterns, origin, has_size in (*forms, (_CORNER_AND_SIZE, 0, True)):
        columns = [i for pattern in patterns if (i := table.find_column(pattern)) is not None]
        if len(columns) < 4:
            continue
        cells = [table.column(i) for i in columns]
        if any(parse_flag(cell) and cell.isalpha() for cell in cells[0]):  # a class, such as left
            continue
        values = {value for column in cells for value in map(parse_number, column) if not math.isnan(value)}
        if values <= {0, 1} and origin == 0:
            continue
        is_normalized = max(values, default=2) < 2
        height, width = (table.find_column(f"(image|img)?{side}") for side in ("height", "width"))
        if width is not None and not has_size and _is_the_boxes_width(table, columns, width):
            height = width = None
        flags = table.find_column("(is)?difficult"), table.find_column("iscrowd|isgroupof")
        origin = 0 if is_normalized else origin
        return BoxColumns(columns, has_size, is_normalized, origin, *flags, (height, width))
    return None


def _is_the_boxes_width(table: Table, columns: list[int], width: int) -> bool:
    rows = zip(*(map(parse_number, table.column(i)) for i in (columns[0], columns[2], width)), strict=True)
    return not any(abs(x2 - x1 - stated) > 1 for x1, x2, stated in rows)
