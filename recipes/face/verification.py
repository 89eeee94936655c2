"""The images and pairs that a face model is scored on, and drawing the pairs from identities."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..data.sources.files import ImageFiles
from ..errors import UserError

log = logging.getLogger(__name__)

PAIR_SEED = 0  # not the run's, so that the same identities give the same pairs in every run and in a pack
PAIRS_OF_EACH_KIND = 3000  # as in LFW


class Pair(NamedTuple):
    first: str
    second: str
    same: bool


@dataclass(frozen=True)
class Verification:
    """N images and P pairs of them.

    Attributes:
        names: Each image's file.
        identities: Who each image shows, int64 ``[N]``; None where only a pair list tells.
        pairs: Indices into ``names``, int64 ``[P, 2]``.
        same: Whether each pair shows one person, bool ``[P]``.
    """

    names: list[str]
    identities: Tensor | None
    pairs: Tensor
    same: Tensor

    @classmethod
    def drawn(cls, names: list[str], identities: np.ndarray) -> "Verification":
        pairs, same = draw_pairs(identities)
        return cls(names, torch.from_numpy(identities), torch.from_numpy(pairs), torch.from_numpy(same))

    @classmethod
    def of_files(
        cls, files: ImageFiles, readable: list[int], pairs: list[Pair] | None, *, labelled: bool
    ) -> "Verification":
        """Pair up the ``readable`` ones of ``files``: as ``pairs`` says, or without it by a draw."""
        names, identities = [files.name(index) for index in readable], files.labels[readable]
        if pairs is None:
            return cls.drawn(names, identities)
        place = {files.path(index): place for place, index in enumerate(readable)}
        usable = [pair for pair in pairs if pair.first in place and pair.second in place]
        if len(usable) < len(pairs):
            log.warning(
                "Dropping %d of %d pairs, which use a skipped image.", len(pairs) - len(usable), len(pairs)
            )
        return cls(
            names,
            torch.from_numpy(identities) if labelled else None,
            torch.tensor([(place[pair.first], place[pair.second]) for pair in usable]),
            torch.tensor([pair.same for pair in usable], dtype=torch.bool),
        )

    def named_pairs(self) -> list[Pair]:
        rows = zip(self.pairs.tolist(), self.same.tolist(), strict=True)
        return [Pair(self.names[first], self.names[second], same) for (first, second), same in rows]

    @property
    def has_both_outcomes(self) -> bool:
        return bool(self.same.any() and not self.same.all())

    def require_both_outcomes(self, source: Path) -> None:
        if not self.has_both_outcomes:
            same = int(self.same.sum())
            raise UserError(
                f"{source} gives {same} same and {len(self.same) - same} different pairs to verify.\n"
                "Both kinds are needed: two or more identities, and two or more images of one of them."
            )


def draw_pairs(identities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Draw as many same as different pairs, none twice, and at most ``PAIRS_OF_EACH_KIND`` of each.

    Identities share the same pairs as evenly as their images allow, or the few people with hundreds
    of photos would supply nearly all of them.

    Args:
        identities: Who each image shows, ``[N]``.

    Returns:
        Image indices ``[P, 2]``, and whether each pair is one person, ``[P]``. Outcomes alternate, so
        contiguous folds are balanced.
    """
    rng = np.random.default_rng(PAIR_SEED)
    order = np.argsort(identities, kind="stable")
    sizes = np.unique(identities, return_counts=True)[1]
    # In this order, an image's later partners are first its own identity's, up to `ends`, then the others'.
    after, ends = np.arange(len(order)) + 1, np.repeat(sizes.cumsum(), sizes)
    available = sizes * (sizes - 1) // 2
    different = int((len(order) - ends).sum())
    count = min(PAIRS_OF_EACH_KIND, int(available.sum()), different)

    picks: list[int] = []
    starts = available.cumsum() - available
    for place, identity in enumerate(np.argsort(available, kind="stable")):
        share = min(available[identity], (count - len(picks)) // (len(sizes) - place))
        picks.extend(starts[identity] + rng.choice(available[identity], share, replace=False))
    same_pairs = _nth_pairs(rng.permutation(np.array(picks, np.int64)), after, ends)
    different_pairs = _nth_pairs(rng.choice(different, count, replace=False), ends, len(order))
    pairs = np.stack([same_pairs, different_pairs], axis=1).reshape(-1, 2)
    return order[pairs], np.tile([True, False], count)


def _nth_pairs(picks: np.ndarray, start: np.ndarray, stop: np.ndarray | int) -> np.ndarray:
    """Rows ``picks`` of the list of all (i, j) with start[i] ≤ j < stop[i], without building that list."""
    counts = stop - start
    totals = counts.cumsum()
    first = np.searchsorted(totals, picks, side="right")
    return np.stack([first, start[first] + picks - (totals - counts)[first]], axis=1)


def linked_people(files: ImageFiles, same_pairs: np.ndarray) -> ImageFiles:
    """Label ``files`` by the connected components of ``same_pairs`` ``[P, 2]``, under no folder's name."""
    first, second = same_pairs.reshape(-1, 2).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(files), len(files)))
    people = connected_components(graph, directed=False)[1]
    entries = ((files.name(index), f"/{person}") for index, person in enumerate(people))
    return ImageFiles(files.folder, entries)
