"""Read COCO JSON, and COCO Camera Traps, whose ids are text and whose annotations need no box."""

import re
from collections.abc import Iterator
from pathlib import Path

from ....data.tables.spellings import fold
from ....data.tables.split_columns import role_of
from ....errors import UnlabelledError, UserError, quote_some
from ..entries import (
    NOT_A_BOX,
    Annotation,
    Box,
    Entry,
    Listing,
    Problems,
    ReadOptions,
    split_name,
    stated_size,
)
from .parsing import Record, as_label, holds, json_starts_with, parse_json

_FORM = 'COCO annotations are an object with the lists "images", "annotations" and "categories".'


def is_coco_file(file: Path) -> bool:
    """Whether it looks like COCO JSON. It is not parsed, so one that is cut short is reported as broken."""
    if file.name == "notes.json" and not holds(file, b'"images"'):  # in Label Studio's export for YOLO
        return False
    return json_starts_with(file, rb"\{") and holds(file, rb'"(annotations|categories|file_name)"')


def read_coco(file: Path, options: ReadOptions) -> Listing:
    content, problems = _parse(file), options.problems
    entries = _read_images(content, file, problems)
    categories = _by_id(content, "categories", "name", file, problems)
    used = set()
    for place, annotation in _records(content, "annotations", file, problems):
        image, category = (_key(annotation.get(key)) for key in ("image_id", "category_id"))
        if image not in entries:
            problems.refuse(
                f"{place} has the image_id {annotation.get('image_id')!r}, which no image has.\n"
                'Add the image to "images", or remove the annotation.'
            )
        elif category not in categories:
            problems.refuse(
                f"{place} has the category_id {annotation.get('category_id')!r}, which no category has: "
                f"their ids are {quote_some([each['id'] for each in categories.values()])}.\n"
                'Correct the id, or add the class to "categories".'
            )
        else:
            used.add(category)
            crowd = annotation.get("iscrowd") in (1, "1")
            difficult = any(annotation.get(key) in (1, "1") for key in ("ignore", "difficult"))
            name = categories[category]["name"]
            entries[image].annotations.append(Annotation(name, _box(annotation), difficult, crowd, place))
    finder = options.image_finder([entry.name for entry in entries.values()], file, split_name(file))
    photos: dict[str, Entry] = {}
    for entry in entries.values():
        entry.folder, (entry.name, entry.not_found) = finder.folder, finder.find(entry.name)
        if (first := photos.setdefault(entry.name, entry)) is not entry:  # listed twice, as after a merge
            first.annotations += entry.annotations
    return Listing(file, list(photos.values()), _declared(categories, used))


def splits_of_images(listing: Listing) -> list[str]:
    """The splits of a file whose images say which they are in, or none."""
    splits = list(dict.fromkeys(entry.split for entry in listing.entries))
    if len(set(map(role_of, splits)) - {None}) < 2:
        return []
    if odd := next((entry for entry in listing.entries if not role_of(entry.split)), None):
        raise UserError(f"{odd.place} is in the split {odd.split!r}. Write train, val or test.")
    return splits


def _parse(file: Path) -> Record:
    content = parse_json(file, _without_masks)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise UserError(f'{file} has no list "images".\n{_FORM} Export the set in that form.')
    for key in ("annotations", "categories"):
        if not isinstance(content.get(key), list) or not content[key]:
            raise UnlabelledError(f'{file} has no "{key}".\n{_FORM} Export the set with its labels.')
    return content


def _without_masks(record: Record) -> Record:
    """Drop segmentation masks, which would take most of the memory."""
    record.pop("segmentation", None)
    return record


def _read_images(content: Record, file: Path, problems: Problems) -> dict[str, Entry]:
    entries = {
        key: Entry(
            file.parent,
            image["file_name"],
            int(image["id"]) if isinstance(image["id"], float) else image["id"],
            f"{file}, image {key}",
            [],
            stated_size(image.get("height"), image.get("width")),
            image,
            split=fold(str(image.get("split") or image.get("subset") or "")),
        )
        for key, image in _by_id(content, "images", "file_name", file, problems).items()
    }
    if not entries:
        raise UserError(f'{file} has no image with an "id" and a "file_name". Export it again.')
    return entries


def _records(content: Record, section: str, file: Path, problems: Problems) -> Iterator[tuple[str, Record]]:
    for index, record in enumerate(content[section]):
        place = f"{file}, {section}[{index}]"
        if isinstance(record, dict):
            yield place, record
        else:
            problems.refuse(f"{place} is {quote_some([record])}, and not an object. Remove it.")


def _by_id(content: Record, section: str, name: str, file: Path, problems: Problems) -> dict[str, Record]:
    """The records that have an id of their own and some text under ``name``."""
    records = {}
    for place, record in _records(content, section, file, problems):
        key, record[name] = _key(record.get("id")), as_label(record.get(name))
        if not key or not record[name]:
            problems.refuse(f'{place} needs an "id" and a "{name}". Add them, or remove it.')
        elif key in records:
            problems.refuse(f"{place} has the id {key}, as an earlier one does. Give each its own.")
        else:
            records[key] = record
    return records


def _key(value: object) -> str:
    """One id may be written as 7, 7.0 and "7". Empty for what is no id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, str | int) else ""


def _box(annotation: Record) -> Box | None:
    if not (bbox := annotation.get("bbox")):
        return None
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
    except (TypeError, ValueError, OverflowError):
        return NOT_A_BOX
    return x, y, x + width, y + height


def _declared(categories: dict[str, Record], used: set[str]) -> dict[str, int | None]:
    """Each class's id. Roboflow adds an unused category that is only the others' parent."""
    parents = {str(category.get("supercategory")) for category in categories.values()}
    declared: dict[str, int | None] = {}
    for key, category in sorted(categories.items(), key=lambda item: item[0] not in used):
        name = category["name"]
        if key in used or name not in parents or category.get("supercategory") == name:
            declared.setdefault(name, int(key) if re.fullmatch(r"-?\d{1,18}", key) else None)
    return declared
