"""Pairs of images to verify, and drawing them from identities."""

from typing import NamedTuple

import numpy as np

PAIR_SEED = 0  # not the run's, so that the same identities give the same pairs in every run and in a pack
PAIRS_OF_EACH_KIND = 3000  # as in LFW


class Pair(NamedTuple):
    first: str
    second: str
    same: bool


def draw_pairs(identities: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw as many same as different pairs, none twice, and at most ``PAIRS_OF_EACH_KIND`` of each.

    Identities share the same pairs as evenly as their images allow, or the few people with hundreds
    of photos would supply nearly all of them.

    Args:
        identities: Who each image shows, ``[N]``.
        seed: Decides the draw.

    Returns:
        Image indices ``[P, 2]``, and whether each pair is one person, ``[P]``. Outcomes alternate, so
        contiguous folds are balanced.
    """
    rng = np.random.default_rng(seed)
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
