"""Holding identities out of training, and the files that record which."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.sources.files import ImageFiles
from ..data.splits.overlap import HashedImages, Overlap
from ..data.splits.split_file import check_share, reading_split, write_split
from ..errors import UserError
from ..system.output_folder import atomic_write
from .pairs import Pair

MAX_IDENTITIES = 1000
MAX_IMAGES = 20_000


def choose_identities(files: ImageFiles, share: float, seed: int) -> list[str]:
    """Pick about ``share`` of the identities, or of a large set about ``MAX_IDENTITIES`` or ``MAX_IMAGES``.

    Those with one image and those with several are drawn apart, so that there are always same pairs.
    """
    check_share(share)
    sizes = np.bincount(files.labels)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    several, single = shuffled[sizes[shuffled] > 1], shuffled[sizes[shuffled] == 1]
    if not _can_hold_out(files):
        raise UserError(
            f"{files.folder} has {len(sizes)} identities, {len(several)} of them with two or more images. "
            "Holding some out for validation takes at least 4 and 2.\nAdd images, or set data.val_root."
        )
    share = min(share, MAX_IDENTITIES / len(sizes), MAX_IMAGES / len(files))
    chosen = [*several[: max(2, round(share * len(several)))], *single[: round(share * len(single))]]
    return [files.class_names[label] for label in sorted(chosen[: len(sizes) - 2])]


def _can_hold_out(files: ImageFiles) -> bool:
    sizes = np.bincount(files.labels)
    return len(sizes) >= 4 and (sizes > 1).sum() >= 2


def held_out_again(whole: HashedImages, overlap: Overlap) -> np.ndarray:
    """The mask of the people that the weights' own run held out, whatever they are called now."""
    held = whole.classes_of(whole.are_among(overlap.before.held_out))
    return held & ~overlap.trained_before(whole, by_people=True)


def choose_untrained(whole: HashedImages, overlap: Overlap, share: float, seed: int) -> list[str]:
    """Identities that the starting weights have not learnt, or none where those are too few.

    Those that their run held out come first, so that the people who were added since can be trained on.
    """
    trained, again = overlap.trained_before(whole, by_people=True), held_out_again(whole, overlap)
    if not trained.any():
        return choose_identities(whole.files, share, seed)
    check_share(share)
    held, new = whole.files.select(again), whole.files.select(~trained & ~again)
    identities = held.class_names if (np.bincount(held.labels) > 1).sum() >= 2 else []
    if _can_hold_out(new) and (not identities or share * len(new.class_names) >= 2):
        return [*identities, *choose_identities(new, share, seed)]
    return identities


@dataclass(frozen=True)
class Split:
    """The held-out ``identities``, and ``pairs`` of their images, named from the data's folder."""

    identities: list[str]
    pairs: list[Pair]

    def fits(self, files: ImageFiles) -> bool:
        """Whether a folder has all the pairs' images by name. The names of records tell nothing."""
        names = {name for pair in self.pairs for name in pair[:2]}
        return not files.names_are_indices and files.named(names).sum() == len(names)

    def pairs_in(self, files: ImageFiles) -> list[Pair]:
        """The pairs as paths of ``files``, the images of these identities."""
        paths = {files.name(index): files.path(index) for index in range(len(files))}
        if missing := [name for pair in self.pairs for name in pair[:2] if name not in paths]:
            raise UserError(
                f"The run's split.json holds out {missing[0]}, which is not in {files.folder}.\n"
                "Restore it, or set data.val_root to verify on other images."
            )
        if files.names_are_indices:  # another file has records of the same names
            label = dict(zip(paths, files.labels.tolist(), strict=True))
            source = files.packed_in or files.folder
            if any((label[first] == label[second]) != same for first, second, same in self.pairs):
                raise UserError(
                    f"The pairs in the run's split.json contradict the labels of {source}.\n"
                    "Give the file that it trained on, or set data.val_root to verify on this one."
                )
        return [Pair(paths[first], paths[second], same) for first, second, same in self.pairs]

    def save(self, folder: Path) -> None:
        """Write ``split.json``, which ``load`` reads, and the same pairs as a pair list, ``pairs.txt``."""
        write_split(folder, {"identities": self.identities, "pairs": self.pairs}, self.load)
        lines = "".join(f"{first}\t{second}\t{same:d}\n" for first, second, same in self.pairs)
        with atomic_write(folder / "pairs.txt") as stream:
            stream.write(lines.encode(errors="surrogateescape"))

    @classmethod
    def load(cls, file: Path) -> "Split":
        with reading_split(file) as record:
            identities, pairs = record["identities"], [Pair(*pair) for pair in record["pairs"]]
            typed = all(tuple(map(type, pair)) == (str, str, bool) for pair in pairs)
            if not (typed and isinstance(identities, list) and set(map(type, identities)) == {str}):
                raise TypeError("an entry has the wrong type")
        return cls(identities, pairs)
