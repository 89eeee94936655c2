"""Read Label Studio's JSON and JSON-MIN exports: a list of tasks, each with a photo and its annotations."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ....data.tables.cells import is_image
from ....errors import UnlabelledError, UserError
from ..entries import (
    NOT_A_BOX,
    Annotation,
    Box,
    Entry,
    Listing,
    ReadOptions,
    split_name,
    stated_size,
)
from ..names import path_in
from .locating import find_photos
from .parsing import Record, as_label, as_number, holds, json_starts_with, parse_json
from .shapes import Size, around, around_ellipse, around_rectangle, as_objects

_SHAPES = ("rectangle", "polygon", "ellipse", "keypoint", "brush")
_LABELS = ("labels", *(f"{shape}labels" for shape in _SHAPES))


def is_label_studio_file(file: Path) -> bool:
    if json_starts_with(file, rb"\[\s*\{"):
        return holds(file, rb'"(annotations|completions|predictions|annotation_id)"\s*:')
    return json_starts_with(file, rb"\{") and holds(file, rb'"from_name"\s*:', rb'"data"\s*:')


def has_annotations(file: Path) -> bool:
    """Whether it is an export, and not a file of tasks to import."""
    pattern = rb'"(annotations|completions)"\s*:\s*\[\s*\{|"annotation_id"'
    return is_label_studio_file(file) and holds(file, pattern)


def read_label_studio(file: Path, options: ReadOptions) -> Listing:
    """Only what a person has submitted counts: no ``predictions``, drafts or skipped tasks."""
    content = parse_json(file)
    entries, unfinished = [], []
    for index, task in enumerate(content if isinstance(content, list) else [content]):
        try:
            if not isinstance(task, dict):
                raise UserError(f"{file}, item {index + 1} is not a task. Export the project as JSON again.")
            place = f"{file}, task {as_label(task.get('id')) or index + 1}"
            if (results := _submitted(task)) is None:
                unfinished.append(place)
            else:
                entries.append(_read_task(task, results, file, place))
        except UserError as error:
            options.problems.refuse(str(error))
    if not entries:
        raise UnlabelledError(
            f"No task in {file} has a submitted annotation, and a model's predictions are not read.\n"
            "In Label Studio, correct and submit each task, and then export the project as JSON."
        )
    if unfinished and not options.as_written:
        options.problems.warn(
            f"{len(unfinished):,} tasks have no submitted annotation and are left out, such as "
            f"{unfinished[0]}. Submit an empty scene without any region."
        )
    return Listing(file, find_photos(entries, file, options, split_name(file)))


def _records(value: object) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _submitted(task: Record) -> list[Record] | None:
    """The results of the annotation that is marked as ground truth, or else of the newest."""
    if "data" not in task:
        return list(_flat_results(task)) if task.get("annotation_id") else None
    annotations = _records(task.get("annotations", task.get("completions")))
    done = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
    done.sort(key=lambda a: (a.get("ground_truth") is True, str(a.get("updated_at") or a.get("created_at"))))
    return _records(done[-1].get("result")) if done else None


def _flat_results(task: Record) -> Iterator[Record]:
    """JSON-MIN has a key for each control. A lone choice is plain text, known only by the usual key."""
    for key, value in task.items():
        if key == "choice" and isinstance(value, str):
            value = {"choices": [value]}
        for each in _records(value if isinstance(value, list) else [value]):
            yield each | {"value": each}


def _read_task(task: Record, results: list[Record], file: Path, place: str) -> Entry:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    names = [value for value in data.values() if isinstance(value, str) and is_image(path_in(value))]
    if data.get("image") in names:
        names = [data["image"]]
    if len({Path(path_in(name)).name for name in names}) != 1:
        raise UserError(f'{place} names {len(names) or "no"} photos. Give it one, under "image" in its data.')
    sizes = (stated_size(each.get("original_height"), each.get("original_width")) for each in results)
    size = next(filter(None, sizes), None)
    return Entry(
        file.parent, names[0], names[0], place, _objects(results, place, size), size, data, is_normalized=True
    )


def _objects(results: list[Record], place: str, size: Size) -> list[Annotation]:
    """A region may have several results under one id: its shape, its labels, and choices about it."""
    regions: dict[object, Record] = {}
    for index, result in enumerate(results):
        if isinstance(value := result.get("value"), dict):
            regions.setdefault(as_label(result.get("id")) or index, {}).update(value)
    shapes = []
    for number, region in enumerate(regions.values(), start=1):
        names = [name for key in _LABELS for name in _names(region.get(key))]
        box = _box(region, size)
        if box and not names:
            raise UserError(f"{place}, region {number} has no label. Give it its class, or remove it.")
        shape = Annotation("", box, place=f"{place}, region {number}")
        names = names or [*_names(region.get("choices")), *_names(region.get("taxonomy"))]
        shapes += [(replace(shape, name=name), None) for name in names]
    return as_objects(shapes)


def _names(value: object) -> list[str]:
    """A taxonomy gives each class as its path from the root."""
    items = value if isinstance(value, list) else [value]
    return list(filter(None, (as_label(i[-1] if isinstance(i, list) and i else i) for i in items)))


def _box(region: Record, size: Size) -> Box | None:
    """In shares of the photo. The file has percentages, and an angle applies to pixels."""
    height, width = size or (1, 1)
    degrees = as_number(region.get("rotation") or 0)

    def pixels(key_x: str, key_y: str) -> tuple[float, float]:
        return as_number(region.get(key_x)) * width / 100, as_number(region.get(key_y)) * height / 100

    if "points" in region:
        x1, y1, x2, y2 = around(region["points"])
        return x1 / 100, y1 / 100, x2 / 100, y2 / 100
    x, y = pixels("x", "y")
    if "radiusX" in region:
        x1, y1, x2, y2 = around_ellipse(x, y, *pixels("radiusX", "radiusY"), degrees, (height, width))
    elif "height" in region or "rectanglelabels" in region:  # a keypoint has a width too
        across, down = pixels("width", "height")
        x1, y1, x2, y2 = around_rectangle(around([(x, y), (x + across, y + down)]), degrees, (x, y), size)
    else:
        return None
    return NOT_A_BOX if degrees and not size else (x1 / width, y1 / height, x2 / width, y2 / height)
