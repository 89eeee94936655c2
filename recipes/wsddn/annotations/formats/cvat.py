"""Read CVAT's XML for images: one file for all photos."""

from collections.abc import Hashable
from pathlib import Path
from xml.etree.ElementTree import Element

from ....data.tables.spellings import fold
from ....data.tables.split_columns import split_name as subset_name
from ....errors import UserError
from ..entries import Annotation, Box, Entry, Listing, ReadOptions, split_name, stated_size
from .locating import find_photos
from .parsing import as_number, holds, parse_xml
from .shapes import Size, around, around_ellipse, around_rectangle, as_objects

MAX_BYTES = 256 * 2**20
_SHAPES = ("box", "polygon", "ellipse", "mask", "cuboid", "tag", "points", "polyline", "skeleton")


def is_cvat_file(file: Path) -> bool:
    """VOC's root is ``<annotation>``, without the s."""
    starts = holds(file, rb"<annotations[\s>]", rb"<(meta|image|track)[\s>/]", within=4096)
    return starts and not holds(file, rb"<annotation[\s>]", within=4096)


def read_cvat(file: Path, options: ReadOptions) -> Listing:
    root = parse_xml(file, MAX_BYTES)
    if root.find("track") is not None:
        raise UserError(
            f"{file} holds tracks, as CVAT's format for video does, and these name no photos.\n"
            'Export the task as "CVAT for images 1.1" with its images. That has the boxes of every frame.'
        )
    entries = []
    for number, image in enumerate(root.findall("image"), start=1):
        try:
            entries.append(_read_image(image, file, number))
        except UserError as error:
            options.problems.refuse(str(error))
    if not entries:
        raise UserError(f'{file} has no <image> with a name. Export the task as "CVAT for images 1.1".')
    entries = find_photos(entries, file, options, split_name(file))
    return Listing(file, entries, dict.fromkeys(tag for entry in entries for tag in entry.tags))


def _read_image(image: Element, file: Path, number: int) -> Entry:
    if not (name := image.get("name", "").strip()):
        raise UserError(f"{file}, <image> number {number} has no name. Add it, or remove the element.")
    place, size = f"{file}, image {name!r}", stated_size(image.get("height"), image.get("width"))
    elements = enumerate((each for each in image if each.tag in _SHAPES), start=1)
    shapes = [_read_shape(each, f"{place}, shape {i}", size) for i, each in elements]
    entry = Entry(file.parent, name, name, place, as_objects(shapes), size, image.attrib)
    if subset := image.get("subset"):  # a project's export has a folder of images for each
        entry.name, entry.other_names, entry.split = f"{subset}/{name}", [name], subset_name(subset)
    return entry


def _read_shape(shape: Element, place: str, size: Size) -> tuple[Annotation, Hashable | None]:
    if not (name := shape.get("label", "").strip()):
        raise UserError(f"{place} has no label. Give it its class, or remove it.")
    ticked = {fold(each.get("name", "")) for each in shape if fold(each.text or "") in ("true", "1")}
    flags = "difficult" in ticked, not ticked.isdisjoint(("iscrowd", "is_crowd"))
    group = shape.get("group_id", "0")
    is_whole = group == "0" or shape.tag == "box"  # people group boxes to relate objects, not to join them
    return Annotation(name, _box(shape, size), *flags, place=place), None if is_whole else group


def _box(shape: Element, size: Size) -> Box | None:
    def numbers(*keys: str) -> list[float]:
        return [as_number(shape.get(key)) for key in keys]

    degrees = as_number(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
            return around_rectangle((x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2), size)
        case "polygon":
            return around([point.split(",") for point in shape.get("points", "").strip("; ").split(";")])
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return around_ellipse(x, y, radius_x, radius_y, degrees, size)
        case "mask":
            x, y, width, height = numbers("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "cuboid":
            corners = [corner + face for corner in ("tl", "bl", "tr", "br") for face in "12"]
            return around([numbers(f"x{corner}", f"y{corner}") for corner in corners])
    return None
