"""Read ``data.boxes``: the boxes that someone drew for a few of the training photos."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, upright_size

from ...data.sources.layouts import existing_path
from ...data.tables.spellings import fold
from ...errors import quote_some
from ..photos import GroundTruth
from .classes import drop_negatives, number_classes
from .entries import Entry, Listing, Problems
from .formats.loose_files import read_loose_files
from .matching import Matcher
from .photo_builder import drawn_boxes, have_one_shape
from .splits import Splits

NO_USABLE_BOX = "gives no usable box for a training photo"
_SAME_BOX = 1.5  # pixels; formats round differently, and some count from 1

Drawn = dict[Entry, GroundTruth]


def read_drawn(data: Mapping[str, Any], splits: Splits, labels: dict[str, int], problems: Problems) -> Drawn:
    """The usable boxes of each of the set's photos that has some, whichever split it is in."""
    path = existing_path(data["boxes"], "data.boxes")
    listings = read_loose_files(path, problems, only_drawn=True)
    matcher = Matcher([entry for listing in splits.listings for entry in listing.entries])
    training = set(splits.listings[0].entries)
    pairs = []
    for listing in listings:
        for entry in listing.entries:
            if entry.has_boxes and (photo := _photo_of(entry, matcher, training, problems)):
                boxed = {each.name for each in entry.annotations if each.box}
                entry.annotations = [each for each in entry.annotations if each.name in boxed]
                if listing.class_numbers == {}:
                    _name_numbers(entry, photo, splits.listings[0], list(labels), problems)
                pairs.append((entry, photo))
    matched = Listing(path, [entry for entry, _ in pairs])
    drop_negatives([matched], data.get("negative_tags"))
    number_classes([matched], list(labels), "the training split", problems)
    drawn: Drawn = {}
    places: dict[Entry, str] = {}
    for entry, photo in pairs:
        if boxes := _fitted(entry, photo, matcher.photo_with(entry), labels, problems):
            if not _agree(drawn.setdefault(photo, boxes), boxes):
                problems.refuse(
                    f"{places[photo]} and {entry.place} give {photo.name} different boxes.\n"
                    "Remove the outdated one, or give data.boxes the path of the other."
                )
            places.setdefault(photo, entry.place)
    return drawn


def report_unused(drawn: Drawn, train: Sequence[Entry], problems: Problems) -> None:
    """Name the drawn photos that are not trained on."""
    training = set(train)
    for photo in (photo for photo in drawn if photo not in training):
        problems.warn(
            f"{photo.path} is a validation photo or a copy of one, so its boxes in data.boxes are not "
            "trained on. Draw on training photos.",
            "drawn boxes that are not trained on",
        )


def _photo_of(entry: Entry, matcher: Matcher, training: set[Entry], problems: Problems) -> Entry | None:
    found = matcher.match(entry)
    if not found:
        problems.warn(
            f"{entry.place} has boxes for {entry.name!r}, which is not among the set's photos, so they are "
            "not used. Correct the name, or add the photo to data.root.",
            "drawn boxes and are not in the set",
        )
        return None
    photo, *others = [each for each in found if each in training] or found
    if others:
        problems.refuse(
            f"{entry.place} has boxes for {entry.name!r}, which could be any of "
            f"{quote_some([each.name for each in (photo, *others)], 3)}.\n"
            f"Name it with its folder, as {photo.name} or {photo.name.replace('/', '__')}, "
            "or put a copy of the photo beside the annotation."
        )
        return None
    if namesakes := [each for each in found if each.path != photo.path]:
        problems.warn(
            f"{entry.place} is taken to mean the training photo {photo.path}, not {namesakes[0].path}. "
            "If that is wrong, remove it.",
            "drawn boxes and a namesake in the validation split",
        )
    return photo


def _name_numbers(entry: Entry, photo: Entry, train: Listing, names: list[str], problems: Problems) -> None:
    """YOLO's numbers without a list of classes are the set's own, if the photo's tags bear that out."""
    by_number = train.class_numbers or {int(name): name for name in names if name.isdecimal()}
    by_number = by_number or dict(enumerate(names))
    named = [replace(each, name=by_number.get(int(each.name), "")) for each in entry.annotations]
    is_sure = train.class_numbers or len(names) == 1
    known = set(map(fold, by_number.values() if is_sure else photo.tags))
    if odd := [old for old, new in zip(entry.annotations, named, strict=True) if fold(new.name) not in known]:
        problems.refuse(
            f"{odd[0].place} has the class {odd[0].name}, and no file says which that is.\n"
            "Put the classes.txt or data.yaml that it was drawn with beside it."
        )
    entry.annotations = [] if odd else named


def _fitted(
    entry: Entry, photo: Entry, copy: Path | None, labels: dict[str, int], problems: Problems
) -> GroundTruth | None:
    """The boxes in the photo's own pixels. They were drawn on ``copy``, if there is one."""
    try:
        size = upright_size(photo.path)
    except UnreadableImageError:  # the set's own reading names it
        return None
    with suppress(UnreadableImageError):
        if copy and (drawn_at := upright_size(copy)) != size:
            if not have_one_shape(drawn_at, size, photo.path):
                problems.refuse(
                    f"{entry.place} was drawn on {copy}, which is {drawn_at[1]}×{drawn_at[0]}, but "
                    f"{photo.path} is {size[1]}×{size[0]}.\n"
                    "Export the boxes without cropping, padding or stretching the photos."
                )
                return None
            entry.size = entry.size or drawn_at
    return drawn_boxes(replace(entry, folder=photo.folder, name=photo.name), size, labels, problems)


def _agree(first: GroundTruth, second: GroundTruth) -> bool:
    """Whether they are the same boxes, as those of a set that was exported in two formats are."""
    near = np.abs(first.boxes[:, None] - second.boxes).max(2) <= _SAME_BOX
    near &= first.labels[:, None] == second.labels
    return bool(near.any(0).all() and near.any(1).all())
