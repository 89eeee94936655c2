"""The classification recipe's data: labelled images to train on, and others of the same classes."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.training_data import trained_on
from ..data.loading.balancing import WeightedBatches, balancing_weights
from ..data.loading.encoded import EncodedLoader
from ..data.loading.image_sets import CachedImages, StreamedImages
from ..data.loading.loaders import ImageLoader, ShuffledBatches
from ..data.loading.module import ImageData
from ..data.sources.files import ImageFiles
from ..data.sources.layouts import existing_path, require_classes
from ..data.sources.tag_list import LabelledSets, classes_of, tags_of
from ..data.splits.draw import draw_images, draw_tagged
from ..data.splits.holdout import SPLIT_FILE, Holdout, restore_holdout
from ..data.splits.overlap import HashedImages, Overlap
from ..data.splits.trained_on import name_digests
from ..data.tables.spellings import match_classes
from ..errors import UserError, did_you_mean, quote_some
from . import digits

log = logging.getLogger(__name__)

_STRAY_SHARE = 0.02  # of the images; where fewer have other than one label, those may be mistakes
_MAX_READERS = 8  # default workers, where they only read files


class ClassifyData(ImageData):
    """Batches of ``(images, labels)`` to train on, and of ``(images, indices into val_labels)``.

    Call ``find``, which decodes nothing, and then ``read``. Without training data, it takes the digits.

    Attributes:
        checkpoint: What is resumed or evaluated.
        multi_label: Whether an image has any number of classes. ``find`` settles None.
        decode: Where training images are decoded. Settle ``auto`` before ``read``.
        train_tags: The classes that each label of ``train_set`` stands for, padded with -1, ``[K, T]``.
        val_names: Each validation image's file.
        val_labels: Its index in ``class_names``, int64 ``[N]``; with ``multi_label``, as ``train_tags``.
        val_trained_on: Which of them are measured as the training set, bool ``[N]``.
        split: The held-out images, if any.
    """

    class_names: list[str]
    train_tags: np.ndarray
    val_names: list[str]
    val_labels: np.ndarray
    val_trained_on: np.ndarray
    overlap: Overlap

    def __init__(
        self,
        *,
        holdout: float = 0.2,
        multi_label: bool | None = None,
        balance: str | None = None,
        decode: str = "workers",
        checkpoint: Checkpoint | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.holdout, self.checkpoint = holdout, checkpoint
        self.multi_label, self.balance, self.decode = multi_label, balance, decode
        self.train_tags = np.empty((0, 1), np.int64)
        self.split: Holdout | None = None
        self.train_files: ImageFiles | None = None
        self._val_files: ImageFiles | None = None

    def find(self, training: bool) -> None:
        """List the images and settle ``class_names``, which for evaluation are the checkpoint's."""
        checkpoint, workers = self.checkpoint, self.workers()
        files, val, source = self._listed(training)
        files, val = self.dataset or files, self.val_dataset or val
        if own := self.val_dataset or (None if val else self.dataset):
            source = own.folder
        self._settle_multi_label([each for each in (files, val) if each])
        self.class_names = files.class_names if files and training else digits.CLASS_NAMES
        if self.multi_label:
            self.class_names = classes_of(self.class_names)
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
        overlap.hash_validation(np.append(name_digests(self.class_names), 0)[labels[counted]])
        used = counted | train_set
        self._val_files = measured.select(used).files
        self.train_files = overlap.train.files if overlap.train else None
        self.val_labels, self.val_trained_on = labels[used], train_set[used]

    def read(self, training: bool) -> None:
        """Check and decode what ``find`` listed, without writing anything."""
        self.tally.total = sum(len(files) for files in (self.train_files, self._val_files) if files)
        if self._val_files:
            self.val_set, readable = self.load_checked(self._val_files)
            if not readable:
                raise UserError(f"No validation image in {self._val_files.folder} can be read. Replace them.")
            self.val_names = [self._val_files.name(index) for index in readable]
            self.val_labels, self.val_trained_on = self.val_labels[readable], self.val_trained_on[readable]
        if self.train_files:
            load = self.stream if self.decode == "device" else self.load
            self.train_set = load(self.train_files)
            self.train_tags = self._tags(self.train_files.class_names, self.train_files.folder)
        elif training or not self._val_files:
            self._read_digits()

    def class_shares(self) -> np.ndarray:
        """The share of the training images that has each class, once they are balanced."""
        images = np.bincount(self.train_set.labels.numpy(), minlength=len(self.train_tags))
        shares = images * (self.balancing() if self.balance else 1) / len(self.train_set)
        places, weights = (self.train_tags + 1).ravel(), shares.repeat(self.train_tags.shape[1])
        return np.bincount(places, weights, len(self.class_names) + 1)[1:]

    def balancing(self) -> np.ndarray:
        """The weight that evens the classes out, for each label of ``train_set``."""
        return balancing_weights(self.train_set.labels.numpy(), self.train_tags)

    def train_dataloader(self) -> ImageLoader:
        if not (self.decode == "device" and isinstance(self.train_set, StreamedImages)):
            return super().train_dataloader()
        self.check_batch_size()
        workers = self.workers(_MAX_READERS)
        return EncodedLoader(
            self.train_set, self.training_batches(), self.tally, workers=workers, pin=self.pins()
        )

    def training_batches(self) -> ShuffledBatches:
        batches = super().training_batches()
        if self.balance != "sampling":
            return batches
        return WeightedBatches(**vars(batches), weights=self.balancing()[self.train_set.labels.numpy()])

    def _settle_multi_label(self, sets: list[ImageFiles]) -> None:
        odd = [np.array([len(tags_of(name)) != 1 for name in each.class_names])[each.labels] for each in sets]
        count, total = sum(int(mask.sum()) for mask in odd), sum(map(len, sets))
        if count and (
            self.multi_label is False or (self.multi_label is None and count < _STRAY_SHARE * total)
        ):
            files, index = next((each, int(m.argmax())) for each, m in zip(sets, odd, strict=True) if m.any())
            tags = quote_some(tags_of(files.class_names[files.labels[index]])) or "none"
            other_way = "train a new model" if self.checkpoint else "add data.multi_label=true"
            raise UserError(
                f"{count:,} of {total:,} images have other than one label: {files.path(index)} has {tags}.\n"
                f"Give each exactly one or, if an image may have any number, {other_way}."
            )
        self.multi_label = bool(self.multi_label or count)

    def _listed(self, training: bool) -> tuple[ImageFiles | None, ImageFiles | None, Path | None]:
        """The images of ``root``, where they are needed; the validation images; and where those come from."""
        known = self.checkpoint.class_names if self.checkpoint else []
        sets = LabelledSets(self.multi_label)
        val_root = None if self.val_root is None else existing_path(self.val_root, "data.val_root")
        if self.root is None or (val_root and not training):
            val_root = sets.find_parts(None, val_root)[1]
            return None, _labelled(sets, val_root, known) if val_root else None, val_root
        root = existing_path(self.root, "data.root")
        train_source, source = sets.find_parts(root, val_root)
        if training and train_source is None:
            raise UserError(f"{root} has no train folder. Add one, or set data.root to the classes' folder.")
        files = val = None
        if training and train_source:
            files = sets.training_images(train_source, source, known)
            known = classes_of(files.class_names)
        if source:
            is_needed = val_root or not train_source
            val = _labelled(sets, source, known) if is_needed else sets.find_images(source, known)
            if not val:  # as competitions hand out their test sets
                log.warning("%s has no labelled images, so it is not used.", source)
        if train_source and not (files or val):
            files = _labelled(sets, train_source, known)
        return files, val, source if val else train_source

    def _hold_out(self, whole: HashedImages, training: bool) -> HashedImages:
        """The images to validate on. An evaluation takes all of a set that its run held nothing out of."""
        checkpoint, overlap = self.checkpoint, self.overlap
        split_file = checkpoint.beside(SPLIT_FILE) if checkpoint else None
        is_same_root = self.root and checkpoint and checkpoint.values["data.root"] == self.root
        if overlap.before.holdout_is_from(whole.digests) or (split_file and (training or is_same_root)):
            held = restore_holdout(whole, overlap.before, split_file)
        elif training and self.multi_label:
            held = draw_tagged(whole, self.holdout, self.seed)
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
        self.train_tags = np.arange(len(digits.CLASS_NAMES))[:, None]
        if not self._val_files:
            self.val_set = CachedImages(pixels[held], torch.arange(int(held.sum())))
            self.val_names = [f"image {index}" for index in np.flatnonzero(held)]
            self.val_labels = self._relabel(digits.CLASS_NAMES, "The built-in set")[labels[held]]
            self.val_trained_on = np.zeros(len(self.val_labels), bool)

    def _relabel(self, names: list[str], source: Path | str) -> np.ndarray:
        """Each of ``names`` in the form of ``val_labels``."""
        return self._tags(names, source) if self.multi_label else self._tags(names, source)[:, 0]

    def _tags(self, combinations: list[str], source: Path | str) -> np.ndarray:
        """The indices in ``class_names`` of each one's classes, padded with -1."""
        tags, names = list(map(tags_of, combinations)), classes_of(combinations)
        labels = match_classes(names, self.class_names, source)
        if unknown := [name for name, label in zip(names, labels, strict=True) if label is None]:
            raise UserError(
                f"{source} has classes that the model is not trained on: {_some(unknown)}."
                f"{did_you_mean(unknown[0], self.class_names)}\n"
                f"Classes are matched by name, and the model's are {_some(self.class_names)}. "
                "Rename the others or move them away."
            )
        label_of, width = dict(zip(names, labels, strict=True)), max(1, *map(len, tags))
        return np.array([[label_of[tag] for tag in each] + [-1] * (width - len(each)) for each in tags])


def _labelled(sets: LabelledSets, source: Path, known: list[str]) -> ImageFiles:
    """Images to validate on, for which one class is enough."""
    files = sets.find_images(source, known)
    return files or require_classes(files, source)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
