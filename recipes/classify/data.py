"""The classification recipe's data: labelled images to train on, and others of the same classes."""

import logging
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..data.decode import Fit
from ..data.files import ImageFiles
from ..data.image_sets import CachedImages
from ..data.layouts import existing_path, find_images, find_splits, require_classes
from ..data.module import ImageData
from ..data.splits.holdout import Holdout, fingerprint
from ..errors import UserError
from ..run.settings import did_you_mean
from . import digits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlierRun:
    """What decided the classes and the hold-out of the run that is resumed or evaluated."""

    class_names: list[str]
    root: str | None
    holdout: float
    seed: int
    split_file: Path | None


class ClassifyData(ImageData):
    """Batches of ``(images, labels)`` to train on, and of ``(images, indices into val_labels)``.

    Call ``find``, which is quick, and then ``read``.

    Args:
        root: A folder a class, a folder of ``train/`` and ``val/`` or ``test/``, RecordIO, or a text
            list of ``path label`` lines. None is the built-in digits.
        val_root: Validation images, as a folder or a list.
        holdout: Share of each class to validate on when there is no validation data.
        earlier: The run that a checkpoint comes from.

    The other arguments are those of ``ImageData``.

    Attributes:
        val_names: Each validation image's file.
        val_labels: Its index in ``class_names``, int64 ``[N]``.
        split: The held-out images, if any.
    """

    class_names: list[str]
    val_names: list[str]
    val_labels: np.ndarray

    def __init__(
        self,
        *,
        root: str | None,
        val_root: str | None = None,
        image_size: tuple[int, int],
        fit: Fit = "crop",
        batch_size: int,
        num_workers: int | None = None,
        holdout: float = 0.2,
        cache_gib: float = 2.0,
        seed: int = 0,
        earlier: EarlierRun | None = None,
    ) -> None:
        super().__init__(
            image_size=image_size,
            fit=fit,
            batch_size=batch_size,
            num_workers=num_workers,
            cache_gib=cache_gib,
            seed=seed,
        )
        self.root, self.val_root, self.holdout, self.earlier = root, val_root, holdout, earlier
        self.split: Holdout | None = None
        self._train_files: ImageFiles | None = None
        self._val_files: ImageFiles | None = None

    def find(self, training: bool) -> None:
        """List the images and settle ``class_names``, which for evaluation are the earlier run's."""
        if self.val_root is not None:
            self._val_files = _labelled(existing_path(self.val_root, "data.val_root"))
        if self.root is not None and (training or not self._val_files):
            self._find_in(existing_path(self.root, "data.root"), training)
        if self.earlier and not training:
            self.class_names = self.earlier.class_names
        else:
            self.class_names = self._train_files.class_names if self._train_files else digits.CLASS_NAMES
        if self._val_files:
            model_labels = self._relabel(self._val_files.class_names, self._val_files.folder)
            self.val_labels = model_labels[self._val_files.labels]

    def read(self, training: bool) -> None:
        """Check and decode what ``find`` listed, without writing anything."""
        self.tally.total = sum(len(files) for files in (self._train_files, self._val_files) if files)
        if self._val_files:
            self.val_set, readable = self.load_checked(self._val_files)
            if not readable:
                raise UserError(f"No validation image in {self._val_files.folder} can be read. Replace them.")
            self.val_names = [self._val_files.name(index) for index in readable]
            self.val_labels = self.val_labels[readable]
        if self._train_files:
            self.train_set = self.load(self._train_files)
        elif training or not self._val_files:
            self._read_digits()

    def _find_in(self, root: Path, training: bool) -> None:
        train_source, val_source = find_splits(root)
        if val_source and not self._val_files:
            self._val_files = find_images(val_source) if train_source else _labelled(val_source)
            if not self._val_files:  # as competitions hand out their test sets
                log.warning("%s has no labelled images, so it is not used.", val_source)
        if train_source is None:
            if training:
                raise UserError(
                    f"{root} has no train folder. Add one, or set data.root to the classes' folder."
                )
        elif training:
            files = self._train_files = require_classes(find_images(train_source), train_source)
            if not self._val_files:
                self._train_files = files.select(~self._hold_out(files))
        elif not self._val_files:
            files = self._val_files = _labelled(train_source)
            if self._was_trained_on(files):
                self._hold_out(files)

    def _was_trained_on(self, files: ImageFiles) -> bool:
        """Whether these are the earlier run's images, in their old place or in a new one."""
        if self.earlier is None or self.earlier.root == self.root:
            return self.earlier is not None
        split_file = self.earlier.split_file
        return split_file is not None and Holdout.load(split_file).fingerprint == fingerprint(files)

    def _hold_out(self, files: ImageFiles) -> np.ndarray:
        """Validate on some of ``files``, and give their mask."""
        if self.earlier is None:
            self.split = Holdout.drawn(files, self.holdout, self.seed)
        elif self.earlier.split_file:
            self.split = Holdout(Holdout.load(self.earlier.split_file).images, fingerprint(files))
        else:
            log.warning(
                "The checkpoint has no split.json, so the hold-out is drawn from its seed. "
                "It is the run's own only if the run held out images and none has been added or removed."
            )
            self.split = Holdout.drawn(files, self.earlier.holdout, self.earlier.seed)
        held = self.split.mask(files)
        self._val_files = files.select(held)
        log.info("Holding out %s of %s images for validation.", f"{held.sum():,}", f"{len(files):,}")
        return held

    def _read_digits(self) -> None:
        log.info("There is no data.root, so these are scikit-learn's handwritten digits.")
        pixels, labels, held = digits.load_digits(self.image_size)
        self.train_set = CachedImages(pixels[~held], torch.from_numpy(labels[~held]))
        if not self._val_files:
            self.val_set = CachedImages(pixels[held], torch.arange(int(held.sum())))
            self.val_names = [f"image {index}" for index in np.flatnonzero(held)]
            self.val_labels = self._relabel(digits.CLASS_NAMES, "The built-in set")[labels[held]]

    def _relabel(self, names: list[str], source: Path | str) -> np.ndarray:
        """The index in ``class_names`` of each of ``names``. macOS spells accents in another way."""
        known = {unicodedata.normalize("NFC", name): label for label, name in enumerate(self.class_names)}
        known |= {name: label for label, name in enumerate(self.class_names)}
        labels = np.array(
            [known.get(name, known.get(unicodedata.normalize("NFC", name), -1)) for name in names]
        )
        if unknown := [name for name, label in zip(names, labels, strict=True) if label < 0]:
            raise UserError(
                f"{source} has classes that the model is not trained on: {_some(unknown)}."
                f"{did_you_mean(unknown[0], self.class_names)}\n"
                f"Classes are matched by name, and the model's are {_some(self.class_names)}. "
                "Rename the others or move them away."
            )
        return labels


def _labelled(source: Path) -> ImageFiles:
    """Images to validate on, for which one class is enough."""
    files = find_images(source)
    return files or require_classes(files, source)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
