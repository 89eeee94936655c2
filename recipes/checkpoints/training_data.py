"""What a checkpoint's model was trained on, also where the checkpoint has no record of it."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from .. import registry
from ..data.sources.files import ImageFiles
from ..data.sources.layouts import find_images, find_splits
from ..data.splits.draw import choose_images
from ..data.splits.holdout import SPLIT_FILE, Holdout
from ..data.splits.overlap import HashedImages, Overlap
from ..data.splits.trained_on import TrainedOn
from ..errors import UserError
from .checkpoint import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)


def trained_on(
    checkpoint: Checkpoint | None, at_hand: ImageFiles | None, workers: int, later: tuple[Path, ...] = ()
) -> TrainedOn:
    """The checkpoint's record, or else one made from its run's ``data.root``.

    Args:
        checkpoint: Of a recipe on labelled images.
        at_hand: The images of this job's ``data.root``, which may be that set in a new place.
        workers: Processes that read files.
        later: The checkpoints whose ``weights`` led to this one.
    """
    if checkpoint and checkpoint.trained_on:
        return checkpoint.trained_on
    if checkpoint is None or checkpoint.path in later:
        return TrainedOn()
    before = trained_on(_started_from(checkpoint), None, workers, (*later, checkpoint.path))
    if checkpoint.values.get("data.root") is None:
        return before
    overlap, by_identity = Overlap(before, workers), registry.recipe(checkpoint.recipe).has_identities
    files, has_val = _listed(checkpoint)
    if files is None and at_hand is not None and _is_the_same_set(checkpoint, at_hand):
        files = at_hand
    if files is None:
        warn_of_no_record(checkpoint)
        nothing = np.empty(0, np.int64)
        return before.extended(nothing, checkpoint.class_names if by_identity else (), nothing, False)
    if by_identity:
        held = ~np.isin(files.class_names, checkpoint.class_names)[files.labels]
    elif file := checkpoint.beside(SPLIT_FILE):
        held = Holdout.load(file).mask(files)
    elif has_val:
        held = np.zeros(len(files), bool)
    else:
        held = choose_images(files.labels, checkpoint.values["data.holdout"], checkpoint.values["seed"])
    overlap.hold_out(HashedImages.read(files, workers), held, training=True)
    return overlap.after_training(by_identity=by_identity)


def warn_of_no_record(checkpoint: Checkpoint) -> None:
    log.warning(
        "%s does not record its training images, and %s is gone, so they cannot be told from others.",
        *(checkpoint.path, checkpoint.values["data.root"]),
    )


def _started_from(checkpoint: Checkpoint) -> Checkpoint | None:
    with suppress(UserError):
        if weights := checkpoint.values.get("weights"):
            return read_checkpoint(Path(weights))
    return None


def _listed(checkpoint: Checkpoint) -> tuple[ImageFiles | None, bool]:
    """The run's training folder or file, if it is still there, and whether it had a validation set.

    The releases that kept no record read all of a list, whatever splits its rows are in.
    """
    root, has_val = Path(checkpoint.values["data.root"]), checkpoint.values.get("data.val_root") is not None
    with suppress(UserError):
        train, val = find_splits(root) if root.is_dir() else (root if root.exists() else None, None)
        if train and (files := find_images(train, known=checkpoint.class_names)):
            return files, has_val or bool(val and find_images(val))
    return None, has_val


def _is_the_same_set(checkpoint: Checkpoint, files: ImageFiles) -> bool:
    """Whether ``files`` has the model's classes, and most names of the images that its run held out."""
    if not set(checkpoint.class_names) <= set(files.class_names):
        return False
    file = checkpoint.beside(SPLIT_FILE)
    return registry.recipe(checkpoint.recipe).has_identities or (
        file is not None and Holdout.load(file).describes(files)
    )
