"""Read another detector's boxes from COCO JSON, results or a whole data set, as proposals."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

from .entries import Boxes, Entry, as_boxes, key_text, reading

log = logging.getLogger(__name__)


def read_coco(file: Path) -> list[Entry]:
    """List the file's images. A data set's go by file name, as its ids need not be the user's."""
    content = json.loads(file.read_bytes())
    content = content if isinstance(content, dict) else {"annotations": content}
    if not isinstance(records := content.get("annotations"), list):
        raise ValueError("it is neither a list of COCO results nor a COCO data set with annotations")
    images = {}
    for number, image in enumerate(content.get("images") or [], 1):
        if (image_id := key_text(_field(image, "id", f"image {number:,}"))) in images:
            raise ValueError(f"two images have the id {image_id}")
        images[image_id] = image
    rows: dict[str, list[list[float]]] = {image_id: [] for image_id in images}
    for number, record in enumerate(records, 1):
        place = f"box {number:,}"
        image_id = key_text(_field(record, "image_id", place))
        if images and image_id not in images:
            raise ValueError(f"{place} has the image_id {image_id}, which is not among the images")
        rows.setdefault(image_id, []).append(_row(record, place))
    if records and all(record.get("score") is None for record in records):
        log.warning("%s has no scores. If it is ground truth, training no longer rests on tags alone.", file)
    return [_entry(file, images.get(key, {"file_name": key}), found) for key, found in rows.items()]


def _field(record: Any, name: str, place: str) -> Any:
    if not isinstance(record, dict) or record.get(name) is None:
        raise ValueError(f"{place} has no {name}")
    return record[name]


def _row(record: dict[str, Any], place: str) -> list[float]:
    """x1, y1, x2, y2 and the score, which is NaN if there is none."""
    box, score = _field(record, "bbox", place), record.get("score")
    try:
        x, y, width, height = map(float, box if isinstance(box, list) else [])
        return [x, y, x + width, y + height, float("nan" if score is None else score)]
    except (TypeError, ValueError):
        raise ValueError(f"{place} needs numbers: a bbox of x, y, width, height, and a score") from None


def _entry(file: Path, image: dict[str, Any], rows: list[list[float]]) -> Entry:
    key = key_text(image.get("file_name") or image["id"])
    height, width = image.get("height"), image.get("width")
    size = (round(float(height)), round(float(width))) if height and width else None
    return Entry(key, file, functools.partial(_convert, file, key, rows), detected=True, size=size)


def _convert(file: Path, key: str, rows: list[list[float]]) -> Boxes:
    with reading(file, f"image {key}"):
        return as_boxes([row[:4] for row in rows], [row[4] for row in rows])
