"""The classification recipe's data: labelled images to train on, and others of the same classes."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.training_data import trained_on
from ..data.loading.image_sets import CachedImages
from ..data.loading.module import ImageData
from ..data.sources.files import ImageFiles
from ..data.sources.layouts import existing_path, find_images, find_parts, require_classes, training_images
from ..data.splits.draw import draw_images
from ..data.splits.holdout import SPLIT_FILE, Holdout, restore_holdout
from ..data.splits.overlap import HashedImages, Overlap
from ..data.splits.trained_on import name_digests
from ..data.tables.spellings import match_classes
from ..errors import UserError, did_you_mean
from . import digits

log = logging.getLogger(__name__)


class ClassifyData(ImageData):
    """Batches of ``(images, labels)`` to train on, and of ``(images, indices into val_labels)``.

    Call ``find``, which decodes nothing, and then ``read``. Without training data, it takes the digits.

    Attributes:
        checkpoint: What is resumed or evaluated.
        val_names: Each validation image's file.
        val_labels: Its index in ``class_names``, int64 ``[N]``.
        val_trained_on: Which of them are measured as the training set, bool ``[N]``.
        split: The held-out images, if any.
    """

    class_names: list[str]
    val_names: list[str]
    val_labels: np.ndarray
    val_trained_on: np.ndarray
    overlap: Overlap

    def __init__(self, *, holdout: float = 0.2, checkpoint: Checkpoint | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.holdout, self.checkpoint = holdout, checkpoint
        self.split: Holdout | None = None
        self._train_files: ImageFiles | None = None
        self._val_files: ImageFiles | None = None

    def find(self, training: bool) -> None:
        """List the images and settle ``class_names``, which for evaluation are the checkpoint's."""
        checkpoint, workers = self.checkpoint, self.workers()
        files, val, source = self._listed(training)
        files, val = self.dataset or files, self.val_dataset or val
        if own := self.val_dataset or (None if val else self.dataset):
            source = own.folder
        self.class_names = files.class_names if files and training else digits.CLASS_NAMES
        if checkpoint and not training:
            self.class_names = checkpoint.class_names
        self.overlap = overlap = Overlap(trained_on(checkpoint, files, workers), workers)
        if val:
            measured = HashedImages.read(val, workers)
            overlap.train = HashedImages.read(files, workers) if files and training else None
        elif files:
            measured = self._hold_out(HashedImages.read(files, workers), training)
        else:
            return
        labels = self._relabel(measured.files.class_names, measured.files.folder)[measured.files.labels]
        counted, train_set = overlap.separate(measured, source)
        overlap.hash_validation(name_digests(self.class_names)[labels[counted]])
        used = counted | train_set
        self._val_files = measured.select(used).files
        self._train_files = overlap.train.files if overlap.train else None
        self.val_labels, self.val_trained_on = labels[used], train_set[used]

    def read(self, training: bool) -> None:
        """Check and decode what ``find`` listed, without writing anything."""
        self.tally.total = sum(len(files) for files in (self._train_files, self._val_files) if files)
        if self._val_files:
            self.val_set, readable = self.load_checked(self._val_files)
            if not readable:
                raise UserError(f"No validation image in {self._val_files.folder} can be read. Replace them.")
            self.val_names = [self._val_files.name(index) for index in readable]
            self.val_labels, self.val_trained_on = self.val_labels[readable], self.val_trained_on[readable]
        if self._train_files:
            self.train_set = self.load(self._train_files)
        elif training or not self._val_files:
            self._read_digits()

    def _listed(self, training: bool) -> tuple[ImageFiles | None, ImageFiles | None, Path | None]:
        """The images of ``root``, where they are needed; the validation images; and where those come from."""
        known = self.checkpoint.class_names if self.checkpoint else []
        val_root = None if self.val_root is None else existing_path(self.val_root, "data.val_root")
        if self.root is None or (val_root and not training):
            return None, _labelled(val_root, known) if val_root else None, val_root
        root = existing_path(self.root, "data.root")
        train_source, source = find_parts(root, val_root)
        if training and train_source is None:
            raise UserError(f"{root} has no train folder. Add one, or set data.root to the classes' folder.")
        files = val = None
        if training and train_source:
            files = training_images(train_source, source, known)
            known = files.class_names
        if source:
            is_needed = val_root or not train_source
            val = _labelled(source, known) if is_needed else find_images(source, known=known)
            if not val:  # as competitions hand out their test sets
                log.warning("%s has no labelled images, so it is not used.", source)
        if train_source and not (files or val):
            files = _labelled(train_source, known)
        return files, val, source if val else train_source

    def _hold_out(self, whole: HashedImages, training: bool) -> HashedImages:
        """The images to validate on. An evaluation takes all of a set that its run held nothing out of."""
        checkpoint, overlap = self.checkpoint, self.overlap
        split_file = checkpoint.beside(SPLIT_FILE) if checkpoint else None
        is_same_root = self.root and checkpoint and checkpoint.values["data.root"] == self.root
        if overlap.before.holdout_is_from(whole.digests) or (split_file and (training or is_same_root)):
            held = restore_holdout(whole, overlap.before, split_file)
        elif training:
            trained = overlap.already_trained(whole, by_identity=False)
            held = draw_images(whole, self.holdout, self.seed, trained)
        else:
            return whole
        log.info("Holding out %s of %s images for validation.", f"{held.sum():,}", f"{len(held):,}")
        self.split = Holdout.load(split_file) if split_file and training else Holdout.of(whole.files, held)
        return overlap.hold_out(whole, held, training=training)

    def _read_digits(self) -> None:
        log.info("There is no data.root, so these are scikit-learn's handwritten digits.")
        pixels, labels, held = digits.load_digits(self.image_size)
        self.train_set = CachedImages(pixels[~held], torch.from_numpy(labels[~held]))
        if not self._val_files:
            self.val_set = CachedImages(pixels[held], torch.arange(int(held.sum())))
            self.val_names = [f"image {index}" for index in np.flatnonzero(held)]
            self.val_labels = self._relabel(digits.CLASS_NAMES, "The built-in set")[labels[held]]
            self.val_trained_on = np.zeros(len(self.val_labels), bool)

    def _relabel(self, names: list[str], source: Path | str) -> np.ndarray:
        """The index in ``class_names`` of each of ``names``."""
        labels = match_classes(names, self.class_names, source)
        if unknown := [name for name, label in zip(names, labels, strict=True) if label is None]:
            raise UserError(
                f"{source} has classes that the model is not trained on: {_some(unknown)}."
                f"{did_you_mean(unknown[0], self.class_names)}\n"
                f"Classes are matched by name, and the model's are {_some(self.class_names)}. "
                "Rename the others or move them away."
            )
        return np.array(labels)


def _labelled(source: Path, known: list[str]) -> ImageFiles:
    """Images to validate on, for which one class is enough."""
    files = find_images(source, known=known)
    return files or require_classes(files, source)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
