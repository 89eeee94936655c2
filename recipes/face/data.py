"""The face recipe's data: identities to train on, and other identities' pairs to verify."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.training_data import trained_on
from ..config.planning import Plan
from ..data.faces.choice import Embed
from ..data.faces.kinds import Alignment, Kind
from ..data.loading.image_sets import ImageSet
from ..data.loading.module import ImageData
from ..data.loading.unreadable import UnreadableTally
from ..data.sources.files import ImageFiles
from ..data.sources.label_list import are_of_one_list
from ..data.sources.layouts import (
    existing_path,
    find_images,
    find_parts,
    find_rec,
    require_classes,
    training_images,
)
from ..data.sources.listing import image_folders, visible_entries
from ..data.splits.draw import choose_identities, draw_identities
from ..data.splits.holdout import SPLIT_FILE, Holdout, restore_identities
from ..data.splits.overlap import HashedImages, Overlap
from ..data.splits.trained_on import TrainedOn
from ..errors import UserError
from ..inference.inputs import alignment_of
from . import synthetic
from .photos import Photos, choosing_model
from .validation.extra_sets import ExtraSets
from .validation.own_pairs import images_of_list, own_sets
from .validation.pair_list import pair_list_for, read_pairs
from .validation.sets import Part, ValidationSet
from .verification import Pair, Verification

log = logging.getLogger(__name__)

_USUAL_HOLDOUT = 0.1


def checkpoint_arguments(plan: Plan) -> dict[str, Any]:
    """What ``FaceData`` takes from the plan's checkpoint or weights."""
    if not (checkpoint := plan.checkpoint):
        return {"weights": plan.source, "alignment": alignment_of(plan)}
    is_same_root = bool(root := plan.config["data"]["root"]) and root == checkpoint.values.get("data.root")
    return {
        "weights": checkpoint,
        "split_file": checkpoint.beside(SPLIT_FILE),
        "is_trained_on": is_same_root,
        "alignment": alignment_of(plan),
        "embed": choosing_model(plan),
    }


class _Paths(NamedTuple):
    """``data.root``, its training part, and the validation images and pair list that there are."""

    root: Path | None
    train: Path | None
    val: Path | None
    pair_list: Path | None


@dataclass(kw_only=True, eq=False, repr=False)
class FaceData(ImageData):
    """Batches of ``(images, labels)`` to train on, and of ``(images, indices)`` from each part of ``sets``.

    Attributes:
        weights: What the model starts from, or is.
        split_file: The ``split.json`` of an earlier run, to hold out the same identities and pairs.
        is_trained_on: The model that is evaluated has learnt from ``root``.
        alignment: In place of ``align`` and ``kind``. ``embed`` chooses among the faces of a photo.
        sets: The validation sets, the run's own pairs first.
        overlap: Keeps them apart from the training images.
    """

    pairs: str | None = None
    bins: str | list[str] | None = None
    ijb: str | None = None
    query: str | None = None
    gallery: str | None = None
    holdout: float | None = None
    align: bool | Literal["auto"] = "auto"
    kind: Kind | None = None
    alignment: Alignment | None = None
    embed: Embed | None = None
    weights: Checkpoint | None = None
    split_file: Path | None = None
    is_trained_on: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.extra = ExtraSets(self.bins, self.ijb, self.query, self.gallery, self.error_handler)
        self.class_names: list[str] = []
        self.sets: list[ValidationSet] = []
        self._split: Holdout | None = None
        alignment = self.alignment or Alignment(self.align, self.image_size, self.kind)
        self.photos = Photos(alignment, self.workers, self.embed, self.skip)

    @property
    def names_validation(self) -> bool:
        """Whether the settings name the images or pairs of the run's own validation set."""
        return bool(self.val_root or self.val_dataset or self.pairs)

    @property
    def is_built_in(self) -> bool:
        """Whether the settings name no data at all."""
        return not (self.has_training_data or self.names_validation or self.extra.are_named)

    @property
    def verification(self) -> Verification | None:
        """The run's own pairs: held out, listed or drawn. None if it has only extra sets."""
        protocols = (each.protocol for each in self.sets if not (each.name or each.is_trained_on))
        return next((protocol for protocol in protocols if isinstance(protocol, Verification)), None)

    def prepare(
        self,
        training: bool,
        check_num_classes: Callable[[int], None] = lambda identities: None,
        only_pairs: bool = False,
    ) -> None:
        """Find, check and decode the images, without writing anything. Call it once.

        Args:
            training: False prepares only ``sets``. The run's own is then all of ``root``, unless something
                sets a part of it aside, or it is training data and there are extra sets.
            check_num_classes: May refuse the number of training identities, before any file is decoded.
            only_pairs: Leave out the sets that are no pairs of images, and those of trained people.
        """
        root = None if self.root is None else existing_path(self.root, "data.root")
        self.extra.find(root, self.image_size, only_pairs=only_pairs)
        paths = self._find_paths(root, training)
        has_val = bool(paths.val or paths.pair_list or self.val_dataset)
        is_seen = self.is_trained_on and not (training or has_val or self._has_held_out)
        if paths.train and is_seen and (only_pairs or self.holdout == 0):
            raise UserError(
                f"No identities of {paths.train} are known to be held out from this model's training.\n"
                "Give data.bins=FILE.bin, or data.root=FOLDER of other identities."
                + f"\nFor figures on the training set, give data.val_root={paths.train}."
                * (not only_pairs)
            )

        train_files, known = None, self.weights.class_names if self.weights else []
        if training or not has_val:
            train_files = training_images(paths.train, paths.val, known) if paths.train else self.dataset
        self.tally = UnreadableTally(self.extra.images + (len(train_files) if train_files else 0))
        if train_files:
            self.photos.judge_root(train_files, training=training, is_on_record=self.is_trained_on)
        default_share = 0 if self.extra.replace_holdout else _USUAL_HOLDOUT
        share = default_share if self.holdout is None else self.holdout
        holds_out = not has_val and bool(share or self.split_file)
        if training and train_files and not holds_out:
            check_num_classes(len(train_files.class_names))
        self._start_overlap(train_files, training, has_files=has_val or bool(self.extra.query))
        self.overlap.numbers_agree = are_of_one_list(paths.train, paths.val)
        self._with_train_set = not only_pairs
        with self.error_handler():
            if has_val:
                self._verify_on_given(paths, training)
            elif train_files and (holds_out or not training):
                whole = self.overlap.train or HashedImages.read(train_files, self.workers())
                self._hold_out(whole, share, training, check_num_classes)
            elif not (self.has_training_data or self.extra.replace_holdout):
                names, identities, images = synthetic.unseen_faces(self.image_size)
                self.sets = [ValidationSet("", Verification.drawn(names, identities), [Part.plain(images)])]
        loaded = self.extra.load(self.load_extra, self.photos.loading(self.load_extra), self.overlap)
        self.sets += [each for each in loaded if self._with_train_set or not each.is_trained_on]

        if train := self.overlap.train:
            self.class_names, self.train_set = train.files.class_names, self.load(self.aligned(train.files))
        elif training:
            self.class_names, self.train_set = synthetic.training_faces(self.image_size)
            check_num_classes(len(self.class_names))

    def error_handler(self) -> AbstractContextManager[None]:
        """Wraps the work on one set. ``check`` catches errors here, and goes on to the next."""
        return nullcontext()

    def aligned(self, files: ImageFiles) -> ImageFiles:
        """Of photos, the faces. Other images stay as they are."""
        return self.photos.align(files) if self.photos.are_in(files) else files

    def load_extra(self, files: ImageFiles) -> tuple[ImageSet, list[int]]:
        return self.load_checked(files)

    def val_dataloader(self) -> Any:
        """A loader for each part of each set, in a list if there are several."""
        loaders = [self.val_loader(part.images) for each in self.sets for part in each.parts]
        return loaders[0] if len(loaders) == 1 else loaders

    def save_split(self, folder: Path) -> None:
        """Write ``split.json`` and ``pairs.txt``, if identities were held out, and ``faceless.csv``."""
        may_hold_out = self.has_training_data and self.verification and not self.names_validation
        if may_hold_out and (folder / "pairs.txt").exists() and not (folder / SPLIT_FILE).exists():
            raise UserError(f"The run could overwrite {folder / 'pairs.txt'}. Choose another output_dir.")
        self.photos.save(folder)
        if self._split:
            self._split.save(folder)

    @property
    def _has_held_out(self) -> bool:
        record = self.weights.trained_on if self.weights else None
        return bool(self.split_file or (record and len(record.held_out)))

    def _find_paths(self, root: Path | None, training: bool) -> _Paths:
        val_root = None if self.val_root is None else existing_path(self.val_root, "data.val_root")
        train, val = find_parts(root, val_root)
        listed = None if self.pairs is None else existing_path(self.pairs, "data.pairs")
        pair_list = None if self.val_dataset else listed or pair_list_for(val, root)
        if training and root and not train:
            raise UserError(
                f"{root} has no train folder. Add one, or set data.root to the identities' folder."
            )
        if train and not training and self._is_only_for_training(train):
            train = None
        return _Paths(root, train, val, pair_list)

    def _start_overlap(self, train_files: ImageFiles | None, training: bool, *, has_files: bool) -> None:
        """Published sets alone are no reason to read the data of a checkpoint that has no record of it."""
        before = self.weights.trained_on if self.weights else None
        if train_files or has_files or training:
            before = trained_on(self.weights, train_files, self.workers())
        self.overlap = Overlap(before or TrainedOn(), self.workers())
        if training and train_files:
            self.overlap.train = HashedImages.read(train_files, self.workers())

    def _is_only_for_training(self, source: Path) -> bool:
        """Whether an evaluation has other sets, and no reason to so much as list ``source``."""
        is_packed = find_rec(source) is not None
        if self.pairs is not None:
            return is_packed
        has_extra = self.extra.replace_holdout or self.extra.images
        if not has_extra or (self._has_held_out and self.is_trained_on):
            return False
        if is_packed and not self.is_trained_on:
            log.info("Not reading %s. To verify on its identities too, give it as data.val_root.", source)
        if is_packed or self.is_trained_on:
            return True
        return source.is_dir() and not any(image_folders(visible_entries(source)))

    def _verify_on_given(self, paths: _Paths, training: bool) -> None:
        """Verify on the pair list, or else on pairs drawn from the validation images."""
        pairs, labelled = None, True
        if source := paths.pair_list:
            pairs = read_pairs(source, [paths.val or paths.train, source, paths.root])
            log.info("Verifying on the %s pairs of %s.", f"{len(pairs):,}", source)
            files, labelled = images_of_list(pairs, paths.val or (None if training else paths.train))
        elif self.val_dataset:
            files, source = self.val_dataset, self.val_dataset.folder
        else:
            assert paths.val
            files, source = require_classes(find_images(paths.val), paths.val), paths.val
        self.tally.total += len(files)
        self._verify(HashedImages.read(files, self.workers()), pairs, source, labelled=labelled)

    def _verify(
        self, val: HashedImages, pairs: list[Pair] | None, source: Path, *, labelled: bool = True
    ) -> None:
        options = {"labelled": labelled, "with_train_set": self._with_train_set}
        load = self.photos.loading(self.load_checked)
        self.sets = own_sets(val, pairs, source, self.overlap, load, **options)

    def _hold_out(
        self, whole: HashedImages, share: float, training: bool, check_num_classes: Callable[[int], None]
    ) -> None:
        """Verify on some identities of ``whole``. An evaluation takes all, unless its run held some out."""
        files, overlap = whole.files, self.overlap
        is_own = overlap.before.holdout_is_from(whole.digests)
        earlier = Holdout.load(self.split_file, by_identity=True) if self.split_file else None
        if earlier and not training:
            is_meant = is_own or self.is_trained_on or earlier.describes(files)
            earlier = earlier if is_meant and earlier.mask(files).any() else None
        if earlier:
            held = earlier.mask(files)
        elif training:
            held = draw_identities(whole, overlap, share, self.seed)
        else:
            held = restore_identities(whole, overlap) if is_own else np.zeros(len(files), bool)
        identities = [files.class_names[label] for label in np.unique(files.labels[held])]
        if training:
            check_num_classes(len(files.class_names) - len(identities))
        if not (earlier or identities):  # nothing is gained by leaving out people whom the weights know
            val = whole.select(choose_identities(files, share, self.seed)) if training else whole
            self._verify(val, None, files.folder)
            return
        log.info("Holding out %d identities, with %d images, for validation.", len(identities), held.sum())
        val = overlap.hold_out(whole, held, training=training)
        self._verify(val, [Pair(*p) for p in earlier.pairs_in(val.files)] if earlier else None, files.folder)
        pairs = self.verification.named_pairs() if self.verification else []
        self._split = earlier or Holdout(identities=identities, pairs=list(pairs))
