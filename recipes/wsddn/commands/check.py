"""``fulgurite check recipe=wsddn``: the photos, their tags, and how many objects the proposals cover."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...config.planning import Plan
from ...errors import UserError, quote_some
from ...inspection.dataset_report import DatasetReport, reporting
from ..annotations.collection import Collection, read_collection
from ..annotations.drawn import NO_USABLE_BOX
from ..photos import Photo
from ..proposals.source import best_near, method_of, proposals_for
from ..synthetic import built_in_scenes, refuse_drawn_boxes
from .propose import recall

_MAX_SEARCHED = 50
_LOST_SPLIT = "No image of the split"  # how the collection reports one in which no header can be read


def check(plan: Plan) -> None:
    with reporting(plan) as report:
        if plan.config["data"]["root"] is None:
            refuse_drawn_boxes(plan.config["data"])
            collection, proposals = built_in_scenes()
            _note_proposals(report, _read_photos(report, collection), proposals)
            return
        collection = read_collection(plan.config["data"], plan.config["seed"], command="check")
        photos = _read_photos(report, collection)
        _note_drawn(report, collection)
        try:
            _check_proposals(report, plan, photos, collection.folder)
        except UserError as error:
            report.add_error(error)


def _read_photos(report: DatasetReport, collection: Collection) -> list[Photo]:
    """Decode and count the photos, and return the readable ones."""
    names, photos = collection.class_names, [*collection.train, *collection.val]
    report.problems += collection.problems
    report.classes.update(dict.fromkeys(names, 0))
    report.read((str(photo.path), [names[tag] for tag in photo.tags]) for photo in photos)
    photos = [photo for photo in photos if report.is_readable(str(photo.path))]
    _require_usable(report, collection)
    untagged, boxed = sum(not photo.tags for photo in photos), sum(map(_has_boxes, photos))
    report.notes.append(
        f"{len(collection.train):,} photos to train on and {len(collection.val):,} to validate on; "
        f"{untagged:,} have no tag, and {boxed:,} have boxes."
    )
    return photos


def _note_drawn(report: DatasetReport, collection: Collection) -> None:
    """Count what ``data.boxes`` gives to train on, and fail it if that is nothing."""
    report.fatal += [problem for problem in collection.problems if NO_USABLE_BOX in problem]
    if not (drawn := [photo.drawn.labels.tolist() for photo in collection.train if photo.drawn]):
        return
    boxed = {label for labels in drawn for label in labels}
    report.metrics |= {"drawn_photos": len(drawn), "drawn_boxes": sum(map(len, drawn))}
    note = f"data.boxes gives {sum(map(len, drawn)):,} boxes in {len(drawn):,} training photos."
    if others := [name for label, name in enumerate(collection.class_names) if label not in boxed]:
        note += f" None is of {quote_some(others)}."
    report.notes.append(note)


def _require_usable(report: DatasetReport, collection: Collection) -> None:
    """Fail a set that has no readable tags, or that has lost a whole split."""
    train, val = (
        [photo for photo in part if report.is_readable(str(photo.path))]
        for part in (collection.train, collection.val)
    )
    report.fatal += [problem for problem in collection.problems if problem.startswith(_LOST_SPLIT)]
    for side, listed, readable in (("train", collection.train, train), ("validate", collection.val, val)):
        if listed and not readable:
            report.add_fatal(f"No photo to {side} on can be read. Replace them.")
    if not any(photo.tags for photo in train or val):
        report.add_fatal(f"No readable photo to {'train' if train else 'validate'} on has a tag. Tag them.")


def _check_proposals(report: DatasetReport, plan: Plan, photos: Sequence[Photo], near: Path) -> None:
    """Read the proposals that there are. Making them takes long, so that is done for a sample at most."""
    data, method, asked = plan.config["data"], method_of(plan.config), plan.config["propose"]["method"]
    found = best_near(photos, near, method, asked) if photos and data["proposals"] is None else None
    searching = data["proposals"] is None and not found
    if searching:
        report.notes.append(
            "No file's proposals are in use. Training makes them, as does `fulgurite propose`."
        )
        boxed = list(filter(_has_boxes, photos))
        chosen = np.random.default_rng(plan.config["seed"]).permutation(len(boxed))[:_MAX_SEARCHED]
        photos = [boxed[index] for index in sorted(chosen)]
    if photos:
        proposals = proposals_for(photos, plan.config, found, report.problems)
        _note_proposals(
            report,
            photos,
            proposals,
            f"Made by {method.name} for a sample" if searching else "Proposals",
        )


def _note_proposals(
    report: DatasetReport, photos: Sequence[Photo], proposals: Sequence[np.ndarray], source: str = "Proposals"
) -> None:
    note = f"{source} of {len(photos):,} photos: {np.mean(list(map(len, proposals))):,.0f} each on average"
    if (covered := recall(photos, proposals)) is not None:
        report.metrics["proposal_recall"] = covered
        note += f", with a recall of {covered:.1%} at IoU 0.5"
        note += f" and {recall(photos, proposals, 0.75):.1%} at 0.75"
    report.notes.append(f"{note}.")
    if not any(map(len, proposals)):
        report.add_fatal(
            f"None of {len(photos):,} photos has a proposal. Set data.proposals to these photos' own."
        )
    elif covered == 0:
        report.add_fatal(
            "The proposals cover none of the annotated boxes, so none can be found. Both must be in the "
            "pixels of these photos: check data.proposals, data.proposal_order and the annotations."
        )


def _has_boxes(photo: Photo) -> bool:
    return photo.truth is not None and len(photo.truth.boxes) > 0
