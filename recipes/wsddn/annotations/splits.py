"""Choose which of a set's named splits to train and to validate on, and read them."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoints.checkpoint import Checkpoint
from ...data.sources.layouts import existing_path, folder_inside
from ...data.tables.spellings import fold
from ...data.tables.split_columns import ROLES, role_of
from ...errors import UnlabelledError, UserError, did_you_mean, quote_some
from .entries import Listing, Problems, ReadOptions, Source, as_text
from .formats.discovery import find_source
from .formats.yolo import is_names_file

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    """A set's ``folder`` and what its splits list. It has at least one of the two."""

    folder: Path
    train: Listing | None
    val: Listing | None

    @property
    def listings(self) -> list[Listing]:
        return [listing for listing in (self.train, self.val) if listing]


def read_splits(data: Mapping[str, Any], problems: Problems, evaluated: Checkpoint | None) -> Splits:
    """Read the annotations of ``data.root`` and ``data.val_root``.

    The settings that an ``evaluated`` checkpoint brings from another set are only hints.
    """
    keys = {*data, "val_root"}
    same = {key for key in keys if evaluated and evaluated.values.get(f"data.{key}") == data.get(key)}
    inherited = set() if {"root", "val_root"} <= same else same
    options = _read_options(data, inherited, problems)
    boxes = data.get("boxes") or (evaluated and evaluated.values.get("data.boxes"))
    if boxes and data["root"]:
        options = _without_boxes(Path(data["root"]).expanduser(), Path(boxes).expanduser().resolve(), options)

    def wanted(key: str, source: Source) -> str | None:
        name = as_text(data.get(key))
        if name and key in inherited and not _split_called(name, source.splits, f"data.{key}", source.folder):
            return None
        return name

    val = val_root = None
    if data.get("val_root") is not None:
        val_root = existing_path(data["val_root"], "data.val_root")
        source = find_source(val_root, replace(options, images_first=False, boxes=None))
        train_name, val_name = _choose_splits(source.splits, None, wanted("val_split", source), source.folder)
        val = _read(source, val_name or (None if source.whole else train_name))
        if evaluated and not (data["root"] and Path(data["root"]).expanduser().exists()):
            return Splits(source.folder, None, val)
    if data["root"] is None:
        raise UserError("data.val_root needs a data.root to train on. Set both, or neither.")

    source = find_source(existing_path(data["root"], "data.root"), options)
    folder, val_split = source.folder, None if val else wanted("val_split", source)
    train_name, val_name = _choose_splits(source.splits, wanted("train_split", source), val_split, folder)
    if source.splits:
        used = [name for name in (train_name, None if val else val_name) if name]
        log.info("Splits of %s: %s.", folder, quote_some(used))
    train = _read(source, train_name) if train_name or not val_name else None
    if train and train.of_folders and (inside := folder_inside(train.source, val_root)):  # it is no class
        train.entries = [e for e in train.entries if not e.name.startswith(inside)] or train.entries
    if val_name and not val:
        try:
            val = _read(source, val_name)
        except UnlabelledError:
            if train is None or (val_split and role_of(val_name) != "test"):
                raise
            log.warning("The split %s of %s has no tags, so it is not used.", val_name, folder)
    return Splits(folder, train, val)


def _without_boxes(root: Path, boxes: Path, options: ReadOptions) -> ReadOptions:
    """Set ``data.boxes`` aside if it lies in ``root``, unless the training photos get their tags from it."""
    if not (root.is_dir() and boxes.is_relative_to(root.resolve()) and boxes.exists()):
        return options
    if boxes.suffix.lower() in (".yaml", ".yml") or is_names_file(boxes):  # it stands for its folder
        boxes = boxes.parent

    def training(aside: Path | None) -> Listing | None:
        with suppress(UserError):
            source = find_source(root.absolute(), replace(options, problems=Problems(True), boxes=aside))
            train, val = _choose_splits(source.splits, None, None, source.folder)
            return _read(source, train) if train or not val else None
        return None

    if (rest := training(boxes)) and rest.of_folders and (whole := training(None)):
        folders, tags = ({fold(tag) for e in each.entries for tag in e.tags} for each in (rest, whole))
        if folders.isdisjoint(tags) and 2 * sum(e.has_boxes for e in whole.entries) > len(rest.entries):
            return options  # most photos have boxes, and the folders are batches or cameras
    return replace(options, boxes=boxes) if rest else options


def _split_called(wanted: str, names: Collection[str], key: str, folder: Path) -> str | None:
    """The split of that name, or else the only one in that role."""
    if (wanted := wanted.lower()) in names:
        return wanted
    found = [name for name in names if wanted in ROLES and role_of(name) == ROLES[wanted]]
    found = [name for name in found if name in ROLES] or found
    if len(found) > 1:
        raise UserError(f"{folder} has several {wanted} splits: {quote_some(found)}. Choose one with {key}.")
    return found[0] if found else None


def _choose_splits(
    names: Collection[str], train: str | None, val: str | None, folder: Path
) -> tuple[str | None, str | None]:
    """The splits that ``data.train_split`` and ``data.val_split`` name, and the usual ones for the rest."""

    def named(wanted: str | None, key: str) -> str | None:
        if wanted is None or (not names and wanted in ("train", "val")):  # a preset, on a set in one piece
            return None
        if found := _split_called(wanted, names, key, folder):
            return found
        there = f"Its splits are {quote_some(sorted(names, key=len))}" if names else "It has none"
        raise UserError(
            f"{key}={wanted}: {folder} has no such split with annotations.{did_you_mean(wanted, names)}\n"
            f"{there}. Set {key}=null for the usual choice."
        )

    def usual(key: str, *roles: str) -> str | None:
        found = (_split_called(role, names, key, folder) for role in roles)
        return next((name for name in found if name and name not in (train, val)), None)

    train, val = named(train, "data.train_split"), named(val, "data.val_split")
    if train is None:
        roles = {role_of(name) for name in ([val] if val else names)}
        order = ["trainval", "train"] if "test" in roles else ["train"] if val else ["train", "trainval"]
        train = usual("data.train_split", *order)
    if val is None:
        val = usual("data.val_split", *(["test"] if role_of(train or "") == "trainval" else ["val", "test"]))
    return train, val


def _read_options(data: Mapping[str, Any], inherited: set[str], problems: Problems) -> ReadOptions:
    images = data.get("images")
    is_gone = "images" in inherited and not Path(images or "").expanduser().exists()
    folder = existing_path(images, "data.images") if images and not is_gone else None
    if folder and not folder.is_dir():
        raise UserError(f"data.images={images} is a file. Give the folder that holds the images.")
    images_first = "images" not in inherited or "root" in inherited
    proposals = Path(data["proposals"]).resolve() if data.get("proposals") else None
    return ReadOptions(problems, folder, images_first, as_text(data.get("group_by")), proposals)


def _read(source: Source, name: str | None) -> Listing:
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
