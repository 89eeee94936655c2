"""Find images and identities that are in both training and validation, and keep them out of the metrics."""

import hashlib
import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..sources.files import ImageFiles
from ..sources.recordio import RecordImages
from .digests import (
    UNKNOWN,
    are_among,
    count_classes,
    digest,
    digests_of,
    is_sampled,
    originals_of,
    read_digests,
    read_originals,
)
from .trained_on import TrainedOn, name_digests

log = logging.getLogger(__name__)

_MAX_OWNERS = 2  # an image under more identities is a placeholder, such as "no photo", and shows nobody
_MAX_LOST_BY_IDENTITY = 0.5  # of the training images; beyond it, the user means to measure on trained people
_MAX_LOST_BY_IMAGE = 0.8  # beyond it, the set is the training set, give or take some images


@dataclass(frozen=True, eq=False)
class HashedImages:
    """Labelled ``files`` and their ``digests``, int64 ``[N]``. ``table`` is ``read_originals``'s."""

    files: ImageFiles
    digests: np.ndarray
    table: np.ndarray | None = None

    @classmethod
    def read(cls, files: ImageFiles, workers: int) -> Self:
        return cls(files, digests_of(files, workers), read_originals(files.packed_in))

    def select(self, mask: np.ndarray) -> Self:
        return self if mask.all() else type(self)(self.files.select(mask), self.digests[mask], self.table)

    @property
    def originals(self) -> np.ndarray:
        """Each image's digest before it was packed, ``[N]``."""
        return originals_of(self.digests, self.table)

    @property
    def all_digests(self) -> np.ndarray:
        """The digests of the images and of their originals."""
        return self.digests if self.table is None else np.append(self.digests, self.originals)

    def are_among(self, others: np.ndarray) -> np.ndarray:
        """The mask of the images that have one of these digests, or whose originals do."""
        found = are_among(self.digests, others)
        return found if self.table is None else found | are_among(self.originals, others)

    def classes_of(self, mask: np.ndarray) -> np.ndarray:
        """The mask of all images in the classes that ``mask`` touches."""
        return np.isin(self.files.labels, self.files.labels[mask])

    def identities_of(self, mask: np.ndarray) -> np.ndarray:
        """``mask``, and all other images of the people that it shows."""
        if not mask.any():
            return mask
        return mask | self.classes_of(mask & (count_classes(self.digests, self.files.labels) <= _MAX_OWNERS))

    def are_named(self, names: np.ndarray) -> np.ndarray:
        """The mask of the images whose class has one of these digests of ``names``."""
        return np.isin(self.names, names)[self.files.labels]

    @cached_property
    def names(self) -> np.ndarray:
        return name_digests(self.files.class_names)

    @cached_property
    def folder_digests(self) -> np.ndarray:
        """The digest of each class's folder, if all have their own: two lists may label one person apart."""
        if self.files.packed_in:
            return np.full(len(self.files.class_names), UNKNOWN, np.int64)
        first = np.unique(self.files.labels, return_index=True)[1].tolist()
        folders = [os.fsencode(self.files.path(index).rpartition(os.sep)[0]) for index in first]
        are_own = len(set(folders)) == len(folders) > 1
        return np.array([digest(folder) if are_own else UNKNOWN for folder in folders], np.int64)


class ValidationMasks(NamedTuple):
    """Masks of the images for the ``val/`` metrics and for the ``train_set/`` ones. One has some."""

    val: np.ndarray
    train_set: np.ndarray


class Overlap:
    """One job's training images, which ``separate`` compares with each validation set.

    Attributes:
        before: What the weights that the job starts from were trained on.
        train: What is left to train on, if the job trains.
        held_out: The digests of what it holds out of its ``data.root``.
        numbers_agree: The validation labels are surely numbered as the training ones are.
    """

    def __init__(self, before: TrainedOn, workers: int) -> None:
        self.before, self.workers = before, workers
        self.train: HashedImages | None = None
        self.held_out = self._lookalikes = np.empty(0, np.int64)
        self.numbers_agree = False
        self._validation_hash = hashlib.sha256()

    @property
    def validation(self) -> str:
        """A hash that differs between jobs whose ``val/`` metrics are of different data."""
        return self._validation_hash.hexdigest()

    def hash_validation(self, *arrays: np.ndarray) -> None:
        """Add what decides a ``val/`` metric besides the images, such as their labels or pairs."""
        for array in arrays:
            self._validation_hash.update(array.tobytes())

    def hold_out(self, whole: HashedImages, held: np.ndarray, *, training: bool) -> HashedImages:
        """Give the ``held`` images of ``whole``. Training takes the others."""
        val = whole.select(held)
        if (val.digests == UNKNOWN).any():
            val = HashedImages.read(val.files, self.workers)
        self.train, self.held_out = whole.select(~held) if training else None, val.digests
        return val

    def already_trained(self, val: HashedImages, *, by_identity: bool) -> np.ndarray:
        """The mask of what the weights have already learnt from."""
        seen = val.are_among(self.before.images)
        if by_identity:
            return val.identities_of(seen) | val.are_named(self.before.people)
        if self.before.is_sampled or is_sampled(val.files):
            return seen | (val.classes_of(seen) & ~val.are_among(self.before.held_out))
        return seen

    def separate(
        self, val: HashedImages, source: object, *, by_identity: bool = False, is_published: bool = False
    ) -> ValidationMasks:
        """Take what is on both sides out of the one that loses the smaller share, and say so.

        What the weights have already learnt from can only leave the metrics. Where that is most of the set,
        it gets metrics of its own.

        Args:
            source: The set's name, for messages.
            by_identity: Its classes are identities. One that has a training identity's image or name is that
                person, with all their images.
            is_published: Its metrics compare with others' only if it stays whole.
        """
        seen = self.already_trained(val, by_identity=by_identity)
        if self.train is not None and not seen.all():
            seen[~seen] = self._remove_from_training(val.select(~seen), source, by_identity, is_published)
        if by_identity:  # so that `eval` agrees, although it has only the checkpoint to compare with
            self._lookalikes = np.append(self._lookalikes, val.digests[seen])
        most = 2 * seen.sum() > len(seen)
        if seen.any():
            _warn_of_overlap(val, seen, source, by_identity, most, is_published)
        if is_published:
            seen = np.full_like(seen, most)
        self.hash_validation(val.digests[~seen])
        return ValidationMasks(~seen, seen & most)

    def leave_out_identities(self, val: HashedImages, source: object) -> None:
        """Train without the people of ``val`` that the weights have not learnt, unless they are most."""
        new = ~self.already_trained(val, by_identity=True)
        if self.train is not None and new.any():
            self._remove_from_training(val.select(new), source, by_identity=True, is_published=True)

    def after_training(self, *, by_identity: bool = False) -> TrainedOn:
        """The record that the job's checkpoints hold."""
        if self.train is None:
            return self.before
        files, images = self.train.files, np.append(self.train.all_digests, self._lookalikes)
        return self.before.extended(
            images, files.class_names if by_identity else (), self.held_out, is_sampled(files)
        )

    def _remove_from_training(
        self, val: HashedImages, source: object, by_identity: bool, is_published: bool
    ) -> np.ndarray:
        """Train without ``val`` if that loses less. Gives the mask of its images that stay in training."""
        assert self.train is not None
        train = self.train = self._with_digests_of_shared_files(self.train, val.files)
        by_name = self.numbers_agree or not _are_numbered_afresh(val.files, train.files)

        def found(one: HashedImages, other: HashedImages) -> np.ndarray:
            shared = one.are_among(other.all_digests)
            if not by_identity:
                return shared
            in_same_folder = are_among(one.folder_digests, other.folder_digests)[one.files.labels]
            shared = one.identities_of(shared) | in_same_folder
            return shared | one.are_named(other.names) if by_name else shared

        shared = found(train, val)
        if not shared.any():
            return np.zeros(len(val.digests), bool)
        most = 1.0 if is_published else found(val, train).mean()
        if by_identity:
            is_better = shared.mean() <= min(most, _MAX_LOST_BY_IDENTITY)
            is_better &= len(np.unique(train.files.labels[~shared])) >= 2
        else:
            is_better = shared.mean() <= min(most, _MAX_LOST_BY_IMAGE)
            shared &= train.classes_of(~shared)  # no class loses its last image
        if is_better and shared.any():
            log.warning(
                "Leaving %s out of training, such as %s: %s has them too.",
                *(_count(train, shared, by_identity), train.files.path(int(shared.argmax())), source),
            )
            self.train = train.select(~shared)
        return found(val, self.train)

    def _with_digests_of_shared_files(self, train: HashedImages, val: ImageFiles) -> HashedImages:
        """A very large set is known by a sample, to which the very files of ``val`` are added."""
        files = train.files
        if not is_sampled(files):
            return train
        if isinstance(files, RecordImages):
            is_same = isinstance(val, RecordImages) and val.rec.samefile(files.rec)
            shared = files.named(map(val.name, range(len(val))) if is_same else ())
        else:
            paths = set(map(val.path, range(len(val))))
            shared = np.fromiter((files.path(i) in paths for i in range(len(files))), bool, len(files))
        unread = shared & (train.digests == UNKNOWN)
        digests = np.where(unread, read_digests(files, unread, self.workers), train.digests)
        return replace(train, digests=digests)


def _are_numbered_afresh(val: ImageFiles, train: ImageFiles) -> bool:
    """Whether the validation labels count from 0 or 1 on their own, as those of lists and RecordIO do."""
    names = val.class_names
    if not all(map(str.isdecimal, names)):
        return False
    numbers = sorted(map(int, names))
    return numbers[0] <= 1 and numbers[-1] - numbers[0] < len(names) and set(names) != set(train.class_names)


def _count(contents: HashedImages, mask: np.ndarray, by_identity: bool) -> str:
    images = f"{mask.sum():,} of {len(mask):,} images"
    return f"{images} ({len(np.unique(contents.files.labels[mask])):,} identities)" if by_identity else images


def _warn_of_overlap(
    val: HashedImages, seen: np.ndarray, source: object, by_identity: bool, most: bool, is_whole: bool
) -> None:
    what = "show people that the model is trained on" if by_identity else "are trained on"
    if most:
        outcome = f"{'Its' if is_whole else 'Their'} figures are named train_set/…, not val/…."
    else:
        outcome = "They count, as the published protocol has it." if is_whole else "They are in no figure."
    log.warning(
        "In %s, %s %s, such as %s. %s",
        *(source, _count(val, seen, by_identity), what, val.files.name(int(seen.argmax())), outcome),
    )
