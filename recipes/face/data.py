"""The face recipe's data: identities to train on, and other identities' pairs to verify."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..data.files import ImageFiles
from ..data.image_sets import ImageSet
from ..data.layouts import existing_path, find_images, find_rec, find_splits, require_classes, visible_entries
from ..data.module import ImageData
from ..data.splits.split_file import SPLIT
from ..data.unreadable import UnreadableTally
from ..errors import UserError
from ..run.settings import Plan
from . import synthetic
from .pairs import PAIR_SEED, Pair, pair_list_for, read_pairs_from
from .split import Split, choose_identities
from .validation.sets import MeasuredSet, Part
from .validation.sources import Found, Sources
from .verification import Verification, files_of, labels_explain, warn_of_overlap

log = logging.getLogger(__name__)

_USUAL_HOLDOUT = 0.1


def about_the_run(plan: Plan) -> dict[str, Any]:
    """What ``FaceData`` takes from the plan's checkpoint."""
    if not (checkpoint := plan.checkpoint):
        return {}
    is_same_root = checkpoint.values.get("data.root") == plan.config["data"]["root"]
    return {"split_file": checkpoint.beside(SPLIT), "is_trained_on": is_same_root}


def _has_no_folders(source: Path) -> bool:
    return source.is_dir() and not any(entry.is_dir() for entry in visible_entries(source))


class FaceData(ImageData):
    """Batches of ``(images, labels)`` to train on, and of ``(images, indices)`` from each part of ``sets``.

    Args:
        root: A folder an identity, a folder of ``train/`` and ``val/`` or ``test/``, RecordIO, or a text
            list of ``path label`` lines. None is the built-in set.
        val_root: Validation images, as a folder or a list.
        pairs: A pair list. By default, the one beside the validation folder, or else drawn pairs.
        bins, ijb, query, gallery: Further sets, as in ``Sources``.
        holdout: Share of the identities to validate on, without ``val_root`` and ``pairs``. None is a
            tenth, or nothing where there are further sets.
        split_file: The ``split.json`` of an earlier run, to hold out the same identities and pairs.
        is_trained_on: The model that is measured has learnt from ``root``.

    The other arguments are those of ``ImageData``.

    Attributes:
        verification: The run's own pairs: held out, listed or drawn. None if it has only further sets.
        sets: All that is measured, the run's own first.
    """

    class_names: list[str]
    verification: Verification | None
    sets: list[MeasuredSet]

    def __init__(
        self,
        *,
        root: str | None,
        val_root: str | None = None,
        pairs: str | None = None,
        bins: str | list[str] | None = None,
        ijb: str | None = None,
        query: str | None = None,
        gallery: str | None = None,
        image_size: tuple[int, int],
        batch_size: int,
        num_workers: int | None = None,
        holdout: float | None = None,
        cache_gib: float = 2.0,
        seed: int = 0,
        split_file: Path | None = None,
        is_trained_on: bool = False,
    ) -> None:
        super().__init__(
            image_size=image_size,
            batch_size=batch_size,
            num_workers=num_workers,
            cache_gib=cache_gib,
            seed=seed,
        )
        self.root, self.val_root, self.pairs = root, val_root, pairs
        self.sources = Sources(bins, ijb, query, gallery)
        self.holdout, self.split_file, self.is_trained_on = holdout, split_file, is_trained_on
        self._can_train = self._can_verify = False
        self._split: Split | None = None
        self.sets = []
        self._own_classes: set[str] = set()  # of the training data, where all of that is verified on

    @property
    def is_built_in(self) -> bool:
        """Whether the settings name no data at all."""
        return not (self.root or self.val_root or self.pairs or self.sources.are_named)

    def setup(self, stage: str) -> None:
        self.prepare(training=stage == "fit")

    def prepare(
        self, training: bool, admit: Callable[[int], None] = lambda identities: None, only_pairs: bool = False
    ) -> None:
        """Find, check and decode the images, without writing anything.

        Args:
            training: False prepares only ``sets``. The run's own is then all of ``root``, unless something
                sets a part of it aside, or it is training data and there are further sets.
            admit: Is told the number of training identities before any file is decoded, and may refuse it.
            only_pairs: Leave out the sets that are no pairs of images.
        """
        if self._can_train or (self._can_verify and not training):
            return
        self.class_names, self.verification, self._split, self.cached_bytes = [], None, None, 0
        root = None if self.root is None else existing_path(self.root, "data.root")
        further = self.sources.find(root, self.image_size, self.attempt, only_pairs=only_pairs)
        train_source, val_source = find_splits(root) if root else (None, None)
        if self.val_root is not None:
            val_source = existing_path(self.val_root, "data.val_root")
        listed = None if self.pairs is None else existing_path(self.pairs, "data.pairs")
        pair_list = listed or pair_list_for(val_source, root)
        if training and root and not train_source:
            raise UserError(
                f"{root} has no train folder. Add one, or set data.root to the identities' folder."
            )
        if train_source and not training and self._is_only_for_training(train_source, further):
            train_source = None
        is_seen = self.is_trained_on and not (training or val_source or pair_list or self.split_file)
        if train_source and is_seen and (only_pairs or self.holdout == 0):
            raise UserError(
                f"No identities of {train_source} are known to be held out from this model's training.\n"
                "Give data.bins=FILE.bin, or data.root=FOLDER of other identities."
            )

        train_files = None
        if train_source and (training or not (val_source or pair_list)):
            train_files = require_classes(find_images(train_source), train_source)
        self.tally = UnreadableTally(further.images + (len(train_files) if train_files else 0))
        share = self.holdout if self.holdout is not None else 0 if further.suffice else _USUAL_HOLDOUT
        holds_out = not (pair_list or val_source) and bool(share or self.split_file)
        if training and train_files and not holds_out:
            admit(len(train_files.class_names))
        with self.attempt():
            if pair_list:
                pairs = read_pairs_from(pair_list, val_source or train_source, root)
                source = val_source or (None if training else train_source)
                self._verify_pairs(pairs, pair_list, source, train_files)
            elif val_source:
                files = require_classes(find_images(val_source), val_source)
                self._verify_apart(files, None, val_source, train_files, labelled=True)
            elif train_files and (holds_out or not training):
                train_files = self._hold_out(train_files, share, training, admit)
            elif not (root or further.suffice):
                names, identities, self.val_set = synthetic.unseen_faces(self.image_size)
                self.verification = Verification.drawn(names, identities, PAIR_SEED)
        self.sets = (
            [MeasuredSet("", self.verification, [Part.plain(self.val_set)])] if self.verification else []
        )
        self.sets += further.load(self.load_further, self.attempt)

        if training and train_files:
            self.class_names, self.train_set = train_files.class_names, self.load(train_files)
        elif training:
            self.class_names, self.train_set = synthetic.training_faces(self.image_size)
            admit(len(self.class_names))
        self._can_train, self._can_verify = training, True

    def attempt(self) -> AbstractContextManager[None]:
        """Around the work on one set. ``check`` notes a refusal here, and goes on to the next."""
        return nullcontext()

    def load_further(self, files: ImageFiles) -> tuple[ImageSet, list[int]]:
        return self.load_checked(files)

    def val_dataloader(self) -> Any:
        """A loader for each part of each set, in a list if there are several."""
        loaders = []
        for part in (part for measured in self.sets for part in measured.parts):
            self.val_set = part.images
            loaders.append(super().val_dataloader())
        return loaders[0] if len(loaders) == 1 else loaders

    def save_split(self, folder: Path) -> None:
        """Write ``split.json`` and ``pairs.txt``, if identities were held out."""
        if self._split:
            self._split.save(Path(folder))

    def warn_of_seen(self, trained: list[str]) -> None:
        """Of an evaluation's identities that are among a model's ``trained`` ones."""
        names = self.verification.names if self.verification else []
        if seen := ({PurePosixPath(name).parent.name for name in names} | self._own_classes) & set(trained):
            log.warning(
                "%d of these identities have the names of training ones, which flatters the scores.",
                len(seen),
            )

    def _is_only_for_training(self, source: Path, further: Found) -> bool:
        """Whether an evaluation has other sets, and no reason to so much as list ``source``."""
        is_packed = find_rec(source) is not None
        if self.pairs is not None:
            return is_packed
        if not (further.suffice or further.images) or (self.split_file and self.is_trained_on):
            return False
        if is_packed and not self.is_trained_on:
            log.info("Not reading %s. To verify on its identities too, give it as data.val_root.", source)
        return is_packed or self.is_trained_on or _has_no_folders(source)

    def _verify_pairs(
        self, pairs: list[Pair], pair_list: Path, source: Path | None, train_files: ImageFiles | None
    ) -> None:
        """Verify on all of ``source`` if the list pairs up its identities, else on the list alone."""
        log.info("Verifying on the %s pairs of %s.", f"{len(pairs):,}", pair_list)
        files = find_images(source) if source else None
        if files and labels_explain(files, pairs):
            self._verify_apart(files, pairs, pair_list, train_files, labelled=True)
        else:
            self._verify_apart(files_of(pairs), pairs, pair_list, train_files, labelled=False)

    def _verify_apart(
        self,
        files: ImageFiles,
        pairs: list[Pair] | None,
        source: Path,
        train_files: ImageFiles | None,
        *,
        labelled: bool,
    ) -> None:
        """Verify on images that the user set apart from the training ones."""
        if train_files:
            warn_of_overlap(train_files, files)
        self.tally.total += len(files)
        self._verify(files, pairs, source, labelled=labelled)

    def _verify(
        self, files: ImageFiles, pairs: list[Pair] | None, source: Path, *, labelled: bool
    ) -> Verification:
        self.val_set, readable = self.load_checked(files)
        verification = Verification.of_files(files, readable, pairs, labelled=labelled, seed=PAIR_SEED)
        verification.require_both_outcomes(source)
        self.verification = verification
        return verification

    def _hold_out(
        self, files: ImageFiles, share: float, training: bool, admit: Callable[[int], None]
    ) -> ImageFiles | None:
        """Verify on some of the identities in ``files``, and return the rest if it is wanted for training."""
        earlier = Split.load(Path(self.split_file)) if self.split_file else None
        if not training and (earlier is None or set(earlier.identities).isdisjoint(files.class_names)):
            self._verify(files, None, files.folder, labelled=True)
            self._own_classes = set(files.class_names if self.is_trained_on else ())
            return None
        identities = earlier.identities if earlier else choose_identities(files, share, self.seed)
        if training:
            admit(len(set(files.class_names).difference(identities)))
        held = np.isin(files.class_names, identities)[files.labels]
        held_files = files.select(held)
        pairs = earlier.pairs_in(held_files) if earlier else None
        verification = self._verify(held_files, pairs, files.folder, labelled=True)
        self._split = earlier or Split(identities, verification.named_pairs())
        log.info("Holding out %d identities, with %d images, for validation.", len(identities), held.sum())
        return files.select(~held) if training else None
