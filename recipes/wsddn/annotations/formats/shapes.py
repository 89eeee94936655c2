"""Turn the shapes that annotation tools draw into upright boxes."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..entries import NOT_A_BOX, Annotation, Box
from .parsing import as_number

Size = tuple[float, float] | None


def around(points: object) -> Box:
    """The box around a list of x, y pairs."""
    if not (isinstance(points, list) and points):
        return NOT_A_BOX
    if not all(isinstance(point, list | tuple) and len(point) == 2 for point in points):
        return NOT_A_BOX
    xs, ys = ([as_number(value) for value in axis] for axis in zip(*points, strict=True))
    return (min(xs), min(ys), max(xs), max(ys)) if all(map(math.isfinite, xs + ys)) else NOT_A_BOX


def around_rectangle(box: Box, degrees: float, pivot: tuple[float, float], size: Size) -> Box:
    """The box around a rectangle that is turned clockwise about ``pivot``."""
    if not degrees:
        return box
    (x1, y1, x2, y2), (x, y), (cos, sin) = box, pivot, _cos_sin(degrees)
    arms = [(corner_x - x, corner_y - y) for corner_x in (x1, x2) for corner_y in (y1, y2)]
    return _clipped(around([(x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in arms]), size)


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float, size: Size) -> Box:
    cos, sin = _cos_sin(degrees)
    dx, dy = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return _clipped(around([(x - dx, y - dy), (x + dx, y + dy)]), size)


def _cos_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
    return math.cos(angle), math.sin(angle)


def _clipped(box: Box, size: Size) -> Box:
    """A round or turned shape may reach far past the edge, and still fit its object."""
    x1, y1, x2, y2 = box
    if size and x1 < size[1] and y1 < size[0] and min(x2, y2) > 0:
        return max(x1, 0), max(y1, 0), min(x2, size[1]), min(y2, size[0])
    return box


def as_objects(shapes: Sequence[tuple[Annotation, Hashable | None]]) -> list[Annotation]:
    """A photo's objects, from its shapes and the group of each.

    A group's shapes of one class are the parts of one object, and its points and lines are that object's
    keypoints. A tag says nothing new if its class has a box.
    """
    objects: dict[Hashable, Annotation] = {}
    for index, (shape, group) in enumerate(shapes):
        if shape.box:
            first = objects.setdefault(key := index if group is None else (shape.name, group), shape)
            if first is not shape and first.box:
                corners = [first.box[:2], first.box[2:], shape.box[:2], shape.box[2:]]
                objects[key] = replace(first, box=around(corners))
    names = {each.name for each in objects.values()}
    groups = {group for shape, group in shapes if shape.box} - {None}
    tags = [shape for shape, group in shapes if shape.name not in names and group not in groups]
    return [*objects.values(), *tags]
