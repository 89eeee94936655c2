"""Build a run's own verification pairs, listed or drawn, among identities that it is not trained on."""

import logging
import os
import re
from pathlib import Path

import numpy as np

from ...data.sources.files import ImageFiles
from ...data.sources.layouts import find_images
from ...data.splits.digests import first_copies
from ...data.splits.overlap import HashedImages, Overlap
from ..verification import Pair, Verification, linked_people
from .sets import Load, Part, ValidationSet

log = logging.getLogger(__name__)

_LFW_PAIRS = (1000, 2200, 6000)  # in its three lists
_LFW_IMAGE = re.compile(r"([^/\\]+)[/\\]\1_\d{4}\.\w+$")


def images_of_list(pairs: list[Pair], source: Path | None) -> tuple[ImageFiles, bool]:
    """All of ``source`` if the list pairs up its identities, else the list's own images; and which it is."""
    files = find_images(source) if source else None
    if files and set(map(files.path, range(len(files)))) >= _paths_in(pairs):
        if not (pair := _contradicted(files, pairs)):
            return files, True
        log.warning(
            "The pair list calls %s and %s %s, unlike their labels. Only its pairs are scored.",
            *(pair.first, pair.second, "one person" if pair.same else "different people"),
        )
    paths = sorted(_paths_in(pairs))
    folder = Path(os.path.commonpath([Path(path).parent for path in paths]))
    names = [Path(path).relative_to(folder).as_posix() for path in paths]
    files = ImageFiles(folder, zip(names, (Path(path).parent.name for path in paths), strict=True))
    if _contradicted(files, pairs):  # the folders are no identities
        place = {path: index for index, path in enumerate(paths)}
        links = np.array([(place[pair.first], place[pair.second]) for pair in pairs if pair.same], np.int64)
        files = linked_people(files, links)
    return files, False


def own_sets(
    val: HashedImages,
    pairs: list[Pair] | None,
    source: Path,
    overlap: Overlap,
    load: Load,
    *,
    labelled: bool,
    with_train_set: bool,
) -> list[ValidationSet]:
    """The pairs of people that are not trained on and, if most are, those of the trained ones.

    Args:
        pairs: None draws them.
        labelled: Whether the classes of ``val`` are the user's own identities.
        with_train_set: False gives no set of trained people, and so perhaps none at all.
    """
    masks = overlap.separate(val, source, by_identity=True, is_published=_is_lfw(pairs))
    distinct = first_copies(val.digests, val.files.labels) if pairs is None else True
    parts = [(masks.val, False), (masks.train_set & with_train_set, True)]
    sets, verification = [], None
    for mask, is_trained_on in (part for part in parts if part[0].any()):
        files, own = val.select(mask & distinct).files, pairs
        if pairs and not mask.all():
            paths = set(map(files.path, range(len(files))))
            own = [pair for pair in pairs if pair.first in paths and pair.second in paths]
            who = "trained" if is_trained_on else "other"
            log.info("Of the %s pairs, %s are among the %s people.", f"{len(pairs):,}", f"{len(own):,}", who)
        images, readable = load(files)
        verification = Verification.of_files(files, readable, own, labelled=labelled)
        if verification.has_both_outcomes:
            sets.append(ValidationSet("", verification, [Part.plain(images)], is_trained_on))
        if not is_trained_on:
            overlap.hash_validation(verification.pairs.numpy(), verification.same.numpy())
    if verification and not sets:
        verification.require_both_outcomes(source)
    return sets


def _is_lfw(pairs: list[Pair] | None) -> bool:
    """A drawn list can be as long, but its outcomes alternate."""
    if pairs is None or len(pairs) not in _LFW_PAIRS or pairs[0].same != pairs[1].same:
        return False
    return all(map(_LFW_IMAGE.search, _paths_in(pairs)))


def _paths_in(pairs: list[Pair]) -> set[str]:
    return {path for pair in pairs for path in pair[:2]}


def _contradicted(files: ImageFiles, pairs: list[Pair]) -> Pair | None:
    """The first pair whose outcome is not what the labels of its images say."""
    label = {files.path(index): files.labels[index] for index in range(len(files))}
    return next((pair for pair in pairs if (label[pair.first] == label[pair.second]) != pair.same), None)
