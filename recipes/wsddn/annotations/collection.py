"""A detection data set as the recipe uses it: classes, and photos to train and to validate on."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.training_data import warn_of_no_record
from ...data.loading.parallel import count_workers
from ...data.sources.layouts import existing_path, folder_inside, visible_entries
from ...data.splits.overlap import Overlap
from ...data.splits.trained_on import TrainedOn
from ...data.tables.cells import is_image
from ...data.tables.split_columns import role_of
from ...errors import UserError, quote_some
from ..photos import Photo
from .classes import category_ids, drop_negatives, find_class_names, number_classes, warn_of_unlearnable
from .entries import Entry, Listing, Problems, ReadOptions, UnlabelledError
from .formats.discovery import AnnotationSource, find_source
from .inputs import read_input
from .overlap import PhotoDigests, make_names_unique, separate
from .partition import check_groups, held_out_of, hold_out, once_merged
from .photo_builder import PhotoBuilder
from .splits import choose_splits, split_called

__all__ = ["Collection", "read_collection", "read_input", "read_photos"]

log = logging.getLogger(__name__)


def _save_nothing(folder: Path) -> None:
    """A set that brings its own splits needs no record of them."""


@dataclass(frozen=True)
class Collection:
    """A data set.

    Attributes:
        folder: Where it lives.
        category_ids: COCO's own id of each class, or else 1 to C.
        problems: What is wrong with it, a line each.
        skipped: Paths of the missing and unreadable images.
        save: Writes ``split.json`` to a run's folder, if photos were held out.
        val_trained_on: Those of ``val`` that are measured as the training set.
        trained_on, validation: As in ``Parts``.
    """

    class_names: list[str]
    train: list[Photo]
    val: list[Photo]
    folder: Path
    category_ids: list[int]
    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    save: Callable[[Path], None] = _save_nothing
    val_trained_on: frozenset[Photo] = frozenset()
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    validation: str = ""


def read_collection(
    data: Mapping[str, Any], seed: int, checkpoint: Checkpoint | None = None, *, command: str = "train"
) -> Collection:
    """Read the set that the ``data`` settings describe, decoding only the images' headers.

    Args:
        data: The settings.
        seed: Chooses the hold-out, unless ``checkpoint`` has one.
        checkpoint: The run that is resumed or evaluated, which fixes the classes.
        command: ``"train"``, ``"eval"``, ``"check"``, which lists problems where those raise, or
            ``"propose"``, which does so too and keeps the photos that are on both sides.
    """
    problems = Problems(only_collects=command in ("check", "propose"))
    limit, group_by = data.get("limit"), _text(data.get("group_by"))
    evaluated = checkpoint if command == "eval" else None
    folder, train, val = _read_splits(data, problems, evaluated)
    listings = [listing for listing in (train, val) if listing]
    drop_negatives(listings, data.get("negative_tags"))
    if train is None and command == "train":
        raise UserError(f"{folder} has no split to train on. Add one called train, or set data.train_split.")
    names = checkpoint.class_names if checkpoint else find_class_names(listings[0], problems)
    whose = "the checkpoint" if checkpoint else "the training split"
    labels = number_classes(listings, names, whose, problems)

    parts = [listing.entries if listing else [] for listing in (train, val)]
    boxed = [any(annotation.box for entry in part for annotation in entry.annotations) for part in parts]
    save: Callable[[Path], None] = _save_nothing
    if train and group_by and not evaluated:
        check_groups(train, group_by, problems)
    digests = PhotoDigests(count_workers(data.get("num_workers")))
    whole = np.zeros(len(parts[0]), np.int64)
    if checkpoint and train and (checkpoint.trained_on is None or len(checkpoint.trained_on.held_out)):
        whole = digests.contents(train.entries).digests
    is_held = bool(train) and not val
    if train and evaluated:
        is_held = held_out_of(train, whole, evaluated, data["root"], bool(val))
    if train and is_held:
        settings = {f"data.{key}": value for key, value in data.items()} | {"seed": seed}
        held, record = hold_out(train, whole, settings, checkpoint, problems)
        parts[0] = [entry for entry, out in zip(train.entries, held, strict=True) if not out]
        if not val:
            parts[1] = [entry for entry, out in zip(train.entries, held, strict=True) if out]
            boxed[1], save = boxed[0], record.save if record else save
    elif not val:
        parts, boxed = parts[::-1], boxed[::-1]
    kept = [part[:limit] for part in parts]

    is_its_set = is_held or not evaluated or evaluated.values["data.root"] == data["root"]
    its_photos = kept[0 if val or is_held else 1] if is_its_set else []
    if is_its_set and train and checkpoint and not checkpoint.trained_on:
        its_val = val if data.get("val_root") is None else None
        its_photos = [*its_photos, *once_merged(train, its_val, folder, checkpoint)]
    overlap = Overlap(_trained_on(checkpoint, data["root"], its_photos, digests), 0)
    measured_apart: list[Entry] = []
    if command != "propose" and kept[1]:
        overlap.train = digests.contents(kept[0]) if kept[0] and not evaluated else None
        if is_held and not val:
            overlap.held_out = digests.contents(kept[1]).digests
        kept[0], kept[1], measured_apart = separate(kept[0], kept[1], digests, overlap, listings[-1].source)
    make_names_unique(kept[0], kept[1] + measured_apart)

    builder = PhotoBuilder(sum(map(len, kept)) + len(measured_apart), labels, group_by, problems)
    train_photos, val_photos = map(builder.photos, kept, boxed)
    trained_on = builder.photos(measured_apart, boxed[1])
    for part, photos in zip(kept, (train_photos, val_photos), strict=True):
        if part and not photos:
            problems.refuse(f"No image of the split with {part[0].path} can be read. Replace them.")
    if train_photos and not evaluated:
        warn_of_unlearnable(names, train_photos, problems)
    problems.sum_up()
    ids = category_ids(names, listings[::-1] if evaluated else listings)
    return Collection(
        *(names, train_photos, val_photos + trained_on, folder, ids, problems.found, builder.skipped, save),
        val_trained_on=frozenset(trained_on),
        trained_on=overlap.after_training(),
        validation=overlap.validation,
    )


def read_photos(data: Mapping[str, Any], seed: int) -> list[Photo]:
    """For commands that need no tags: the data set's photos, or all that a plain folder holds."""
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
    return read_input(root, tags=None, class_names=[], negative_tags=(), limit=data.get("limit"))


def _read_splits(
    data: Mapping[str, Any], problems: Problems, evaluated: Checkpoint | None
) -> tuple[Path, Listing | None, Listing | None]:
    """The set's folder and its splits. Settings that a checkpoint brings from another set are only hints."""
    inherited = set()
    if evaluated and any(
        evaluated.values.get(f"data.{key}") != data.get(key) for key in ("root", "val_root")
    ):
        inherited = {key for key, value in data.items() if evaluated.values.get(f"data.{key}") == value}
    images = _text(data.get("images"))
    gone = "images" in inherited and not Path(images or "").expanduser().exists()
    folder = existing_path(images, "data.images") if images and not gone else None
    if folder and not folder.is_dir():
        raise UserError(f"data.images={images} is a file. Give the folder that holds the images.")
    first = "images" not in inherited or "root" in inherited
    proposals = Path(data["proposals"]).resolve() if data.get("proposals") else None
    options = ReadOptions(problems, folder, first, _text(data.get("group_by")), proposals)

    def wanted(key: str, source: AnnotationSource) -> str | None:
        name = _text(data.get(key))
        if name and key in inherited and not split_called(name, source.splits, f"data.{key}", source.folder):
            return None
        return name

    val = None
    if data.get("val_root") is not None:
        source = find_source(
            existing_path(data["val_root"], "data.val_root"), replace(options, images_first=False)
        )
        train_name, val_name = choose_splits(source.splits, None, wanted("val_split", source), source.folder)
        val = _read(source, val_name or (None if source.whole else train_name))
        if evaluated and not (data["root"] and Path(data["root"]).expanduser().exists()):
            return source.folder, None, val
    if data["root"] is None:
        raise UserError("data.val_root needs a data.root to train on. Set both, or neither.")
    source = find_source(existing_path(data["root"], "data.root"), options)
    val_split = None if val else wanted("val_split", source)
    train_name, val_name = choose_splits(
        source.splits, wanted("train_split", source), val_split, source.folder
    )
    if source.splits:
        log.info(
            "Splits of %s: %s.",
            source.folder,
            quote_some([n for n in (train_name, not val and val_name) if n]),
        )
    train = _read(source, train_name) if train_name or not val_name else None
    if train and val and train.of_folders:  # a validation folder among the classes is none of them
        inside = folder_inside(train.source, existing_path(data["val_root"], "data.val_root"))
        if inside and (others := [entry for entry in train.entries if not entry.name.startswith(inside)]):
            train = replace(train, entries=others)
    if val_name and not val:
        try:
            val = _read(source, val_name)
        except UnlabelledError:
            if train is None or (val_split and role_of(val_name) != "test"):
                raise
            log.warning("The split %s of %s has no tags, so it is not used.", val_name, source.folder)
    return source.folder, train, val


def _read(source: AnnotationSource, name: str | None) -> Listing:
    if not (read := source.splits[name] if name else source.whole):
        raise UserError(
            f"{source.folder} has the splits {quote_some(list(source.splits))}. Give the file of one."
        )
    listing = read()
    if not any(entry.annotations for entry in listing.entries):
        if not listing.entries:
            raise UserError(f"{listing.source} gives no photo. Check its form.")
        if role_of(name or "") == "test":
            raise UnlabelledError(f"No photo in {listing.source} has a tag. Choose another split.")
    return listing


def _trained_on(
    checkpoint: Checkpoint | None, root: object, at_hand: list[Entry], digests: PhotoDigests
) -> TrainedOn:
    """The checkpoint's record, or else one made from its run's data, which may be ``at_hand`` in ``root``."""
    if checkpoint is None or checkpoint.trained_on or checkpoint.values["data.root"] is None:
        return (checkpoint and checkpoint.trained_on) or TrainedOn()
    values, overlap = checkpoint.values, Overlap(TrainedOn(), 0)
    if values["data.root"] != root:
        with contextlib.suppress(UserError):
            data = {key.removeprefix("data."): values[key] for key in values if key.startswith("data.")}
            return read_collection(data, values["seed"], checkpoint).trained_on
    if at_hand:
        overlap.train = digests.contents(at_hand)
    else:
        warn_of_no_record(checkpoint)
    return overlap.after_training()


def _text(value: object) -> str | None:
    return None if value is None else str(value)
