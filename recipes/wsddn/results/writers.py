"""Write detections as COCO JSON and as CSV, in the pixels of the full-size, upright photos."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ...system.spreadsheet import Cell
from ..photos import Detections, Photo

VERSION = 1
COLUMNS = ("file", "class", "score", "x1", "y1", "x2", "y2")


def table_rows(photo: Photo, found: Detections, class_names: Sequence[str]) -> list[list[Cell]]:
    """A CSV row for each box, or a row with the file alone for a photo that has none."""
    if not len(found.boxes):
        return [[photo.name, *[None] * (len(COLUMNS) - 1)]]
    return [[photo.name, class_names[label], score, *box] for label, score, box in _rounded(found)]


def image_ids(photos: Sequence[Photo]) -> dict[Photo, int]:
    """COCO's own ids where all the photos have one, or else 1 to N."""
    own = {photo: photo.id for photo in photos if isinstance(photo.id, int)}
    if len(set(own.values())) == len(photos):
        return own
    return {photo: number for number, photo in enumerate(photos, 1)}


class Written(NamedTuple):
    """How much of a COCO set is in its file."""

    photos: int
    boxes: int
    length: int


class CocoWriter:
    """Writes a COCO set, whose annotations also have a ``score``. No box stays in memory.

    However its block ends, it leaves a whole set of the photos that were added.
    """

    def __init__(
        self,
        path: Path,
        ids: Mapping[Photo, int],
        class_names: Sequence[str],
        category_ids: Sequence[int],
        info: Mapping[str, Any],
    ) -> None:
        categories = [
            {"id": int(number), "name": name, "supercategory": "none"}
            for number, name in zip(category_ids, class_names, strict=True)
        ]
        start = {"info": {"version": VERSION, **info}, "licenses": [], "categories": categories}
        self._ids, self._category_ids, self._photos = ids, category_ids, list[Photo]()
        path.parent.mkdir(exist_ok=True)
        self._file = path.open("xb")
        self._file.write(f'{json.dumps(start).removesuffix("}")}, "annotations": ['.encode())
        self.written = Written(0, 0, self._file.tell())

    def __enter__(self) -> Self:
        return self

    def add(self, photo: Photo, found: Detections) -> None:
        photos, boxes, _ = self.written
        for label, score, (x1, y1, x2, y2) in _rounded(found):
            width, height, boxes = round(x2 - x1, 2), round(y2 - y1, 2), boxes + 1
            annotation = {
                "id": boxes,  # pycocotools takes 0 for no match
                "image_id": self._ids[photo],
                "category_id": int(self._category_ids[label]),
                "bbox": [x1, y1, width, height],
                "area": round(width * height, 4),
                "iscrowd": 0,
                "score": score,
            }
            self._write_entry(annotation, boxes)
        self._photos.append(photo)
        self.written = Written(photos + 1, boxes, self._file.tell())

    def __exit__(self, *_: object) -> None:
        with self._file as file:
            file.truncate(file.seek(self.written.length))  # a signal may have come in the middle of a photo
            file.write(b'], "images": [')
            for number, photo in enumerate(self._photos[: self.written.photos], 1):
                height, width = photo.size
                image = {"id": self._ids[photo], "file_name": photo.name, "height": height, "width": width}
                self._write_entry(image, number)
            file.write(b"]}\n")

    def _write_entry(self, entry: Mapping[str, Any], number: int) -> None:
        self._file.write(b", " * (number > 1) + json.dumps(entry).encode())


def shortest_floats(values: np.ndarray) -> list[float]:
    """float32 values in their own shortest digits, which keep their order, rather than in float64's."""
    return [float(str(value)) for value in values]


def _rounded(found: Detections) -> Iterator[tuple[int, float, list[float]]]:
    boxes = found.boxes.astype(np.float64).round(2).tolist()
    return zip(found.labels.tolist(), shortest_floats(found.scores), boxes, strict=True)
