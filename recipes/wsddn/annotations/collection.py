"""Read a detection data set: its classes, and the photos to train and to validate on."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.training_data import warn_of_no_record
from ...data.sources.layouts import existing_path
from ...data.sources.listing import visible_entries
from ...data.splits.holdout import Holdout
from ...data.splits.overlap import Overlap
from ...data.splits.trained_on import TrainedOn
from ...data.tables.cells import is_image
from ...errors import UnlabelledError, UserError, quote_some
from ..photos import Photo
from .classes import category_ids, drop_negatives, find_class_names, number_classes, warn_of_unlearnable
from .drawn import NO_USABLE_BOX, Drawn, read_drawn, report_unused
from .entries import Problems
from .inputs import read_input
from .partition import Partition
from .photo_builder import build_photos
from .splits import read_splits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collection:
    """A detection data set.

    Attributes:
        folder: Where it lives.
        category_ids: COCO's own id of each class, or else 1 to C.
        problems: What is wrong with it, a line each.
        skipped: Paths of the missing and unreadable images.
        holdout: The record of ``val``, if it was held out.
        val_trained_on: Those of ``val`` that are scored as the training set.
        trained_on, validation: As in ``Parts``.
    """

    class_names: list[str]
    train: list[Photo]
    val: list[Photo]
    folder: Path
    category_ids: list[int]
    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    holdout: Holdout | None = None
    val_trained_on: frozenset[Photo] = frozenset()
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    validation: str = ""

    def save(self, folder: Path) -> None:
        """Write ``split.json`` to a run's folder, if photos were held out."""
        if self.holdout:
            self.holdout.save(folder)


def read_collection(
    data: Mapping[str, Any], seed: int, checkpoint: Checkpoint | None = None, *, command: str = "train"
) -> Collection:
    """Read the set that the ``data`` settings describe, decoding only the images' headers.

    Args:
        seed: Chooses the hold-out, unless ``checkpoint`` has one.
        checkpoint: The run that is resumed or evaluated, which fixes the classes.
        command: ``"train"``, ``"eval"``, ``"check"``, which lists problems where those raise, or
            ``"propose"``, which does so too and keeps the photos that are on both sides. Only ``"train"``
            and ``"check"`` read ``data.boxes``.
    """
    problems = Problems(only_collects=command in ("check", "propose"))
    evaluated = checkpoint if command == "eval" else None
    splits = read_splits(data, problems, evaluated)
    folder, listings = splits.folder, splits.listings
    drop_negatives(listings, data.get("negative_tags"))
    if splits.train is None and command == "train":
        raise UserError(f"{folder} has no split to train on. Add one called train, or set data.train_split.")
    names = checkpoint.class_names if checkpoint else find_class_names(listings[0], problems)
    whose = "the checkpoint" if checkpoint else "the training split"
    labels = number_classes(listings, names, whose, problems)
    drawn: Drawn = {}
    has_boxes = data.get("boxes") is not None and command in ("train", "check")
    if has_boxes:
        try:
            drawn = read_drawn(data, splits, labels, problems)
        except UserError as error:
            problems.refuse(str(error))

    settings = {f"data.{key}": value for key, value in data.items()} | {"seed": seed}
    parts = Partition(splits, settings, checkpoint, problems, is_eval=bool(evaluated), drawn=drawn)
    overlap = Overlap(_trained_on(checkpoint, data, parts), 0)
    if parts.val and command != "propose":
        parts.separate(overlap)
    parts.make_names_unique()

    problems.unreadable.total = len(parts.train) + len(parts.val) + len(parts.val_trained_on)
    train = build_photos(parts.train, listings[0], labels, problems, drawn)
    val = build_photos(parts.val, listings[-1], labels, problems)
    val_trained_on = build_photos(parts.val_trained_on, listings[-1], labels, problems)
    for entries, photos in ((parts.train, train), (parts.val, val)):
        if entries and not photos:
            problems.refuse(f"No image of the split with {entries[0].path} can be read. Replace them.")
    report_unused(drawn, parts.train, problems)
    if has_boxes and not any(photo.drawn for photo in train):
        problems.refuse(
            f"data.boxes={data['boxes']} {NO_USABLE_BOX}.\n"
            "Give boxes as COCO, VOC, YOLO, LabelMe, CVAT, Label Studio or CSV files, or leave the key out."
        )
    if train and not evaluated:
        warn_of_unlearnable(names, train, problems)
    problems.log_totals()
    return Collection(
        class_names=names,
        train=train,
        val=val + val_trained_on,
        folder=folder,
        category_ids=category_ids(names, listings[::-1] if evaluated else listings),
        problems=problems.found,
        skipped=problems.skipped,
        holdout=parts.holdout,
        val_trained_on=frozenset(val_trained_on),
        trained_on=overlap.after_training(),
        validation=overlap.validation,
    )


def read_photos(data: Mapping[str, Any], seed: int) -> list[Photo]:
    """Read photos for a command that needs no tags: the data set's, or all that a plain folder holds."""
    root = existing_path(data["root"], "data.root")
    if not (root.is_file() and is_image(root.name)):
        with contextlib.suppress(UnlabelledError):
            collection = read_collection(data, seed, command="propose")
            photos = [*collection.train, *collection.val]
            # A plain folder's subfolders pass for classes, which would leave out the photos beside them.
            loose = root.is_dir() and any(is_image(entry.name) for entry in visible_entries(root))
            if not loose or any(photo.truth or photo.path.parent == root for photo in photos):
                if collection.skipped:
                    log.warning(
                        "Skipping missing or unreadable images: %s. `fulgurite check` says why.",
                        quote_some([Path(path).name for path in collection.skipped], 3),
                    )
                return photos
            log.info("Taking %s as a plain folder, with all its photos.", root)
    return read_input(root, limit=data.get("limit"))


def _trained_on(checkpoint: Checkpoint | None, data: Mapping[str, Any], parts: Partition) -> TrainedOn:
    """The checkpoint's record, or else one made from its run's data, which may be the set in ``parts``."""
    if checkpoint and checkpoint.trained_on:
        return checkpoint.trained_on
    if checkpoint is None or checkpoint.values["data.root"] is None:
        return TrainedOn()
    values, overlap = checkpoint.values, Overlap(TrainedOn(), 0)
    if values["data.root"] != data["root"]:
        with contextlib.suppress(UserError):
            own = {key.removeprefix("data."): values[key] for key in values if key.startswith("data.")}
            return read_collection(own, values["seed"], checkpoint).trained_on
    is_its_set = parts.has_holdout or not parts.is_eval or values["data.root"] == data["root"]
    if is_its_set and (entries := parts.trained_without_record(data.get("val_root") is not None)):
        overlap.train = parts.hashed(entries)
    else:
        warn_of_no_record(checkpoint)
    return overlap.after_training()
