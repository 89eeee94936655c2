"""Read LabelMe: a JSON file a photo. X-AnyLabeling writes the same."""

import math
import os
import posixpath
from collections.abc import Hashable, Sequence
from pathlib import Path

from ....errors import UserError
from ..entries import NOT_A_BOX, Annotation, Box, Entry, Listing, ReadOptions, stated_size
from .locating import find_photos, warn_of_unannotated
from .parsing import Record, as_label, as_number, holds, json_starts_with, parse_json
from .shapes import Size, around, around_ellipse, as_objects

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_CLASSES = ("__ignore__", "_background_")


def is_labelme_file(file: Path) -> bool:
    return json_starts_with(file, rb"\{") and holds(file, rb'"shapes"\s*:', rb'"(imagePath|shape_type)"')


def read_labelme(root: Path, files: Sequence[Path], options: ReadOptions) -> Listing:
    """The photos of ``files``. ``root`` is the folder that they were found in, or the one file."""
    folder, entries = Path(os.path.commonpath([file.parent for file in files])), []
    for file in files:
        try:
            entries.append(read_labelme_file(file, folder))
        except UserError as error:
            options.problems.refuse(str(error))
    entries = find_photos(entries, folder, options)
    if root.is_dir():
        warn_of_unannotated(entries, root, "JSON", options)
    return Listing(root, entries)


def read_labelme_file(file: Path, folder: Path) -> Entry:
    """Its own name, from ``folder``, comes first, as ``imagePath`` is left behind when files are renamed."""
    content = parse_json(file)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise UserError(f'{file} has no list "shapes", as a LabelMe file does. Save it again, or move it.')
    size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
    shapes = [_read_shape(shape, f"{file}, shapes[{i}]", size) for i, shape in enumerate(content["shapes"])]
    flags = content["flags"] if isinstance(content.get("flags"), dict) else {}
    shapes += [(Annotation(name), None) for name, is_set in flags.items() if is_set is True and name.strip()]
    objects = [each for each in as_objects(shapes) if each.name not in _NO_CLASSES]
    stem = file.relative_to(folder).with_suffix("").as_posix()
    entry = Entry(folder, stem, stem, str(file), objects, size)
    if stated := as_label(content.get("imagePath")).replace("\\", "/"):
        parent, name = posixpath.split(stated)
        paths = (posixpath.join(parent, file.stem), stated, name)
        entry.other_names = [posixpath.normpath(posixpath.join(posixpath.dirname(stem), p)) for p in paths]
    return entry


def _read_shape(shape: object, place: str, size: Size) -> tuple[Annotation, Hashable | None]:
    if not isinstance(shape, dict) or not (name := as_label(shape.get("label"))):
        raise UserError(f'{place} has no "label". Give it its class, or remove it.')
    annotation = Annotation(name, _box(shape, size), shape.get("difficult") is True, place=place)
    return annotation, as_label(shape.get("group_id")) or None


def _box(shape: Record, size: Size) -> Box | None:
    kind, points = shape.get("shape_type"), shape.get("points")
    if kind in _WITHOUT_AREA:
        return None
    box = around(points)
    if kind != "circle" or box is NOT_A_BOX:
        return box
    if not isinstance(points, list) or len(points) != 2:
        return NOT_A_BOX
    x, y = map(as_number, points[0])  # the centre; the other point is on the rim
    radius = math.hypot(box[2] - box[0], box[3] - box[1])
    return around_ellipse(x, y, radius, radius, 0, size)
