"""Let rare classes count as much as common ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .loaders import ShuffledBatches


def balancing_weights(labels: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Each label's weight: one over the images of its rarest class, scaled to a mean of 1 over the images.

    Args:
        labels: Of the images, as rows of ``tags``, ``[N]``.
        tags: The classes of each label, padded with -1, ``[K, T]``. Having none counts as a class.
    """
    images, is_class = np.bincount(labels, minlength=len(tags)), tags >= 0
    is_class[:, 0] = True
    sizes = np.bincount((tags + 1).ravel(), (images[:, None] * is_class).ravel()).clip(min=1)
    weights = (is_class / sizes[tags + 1]).max(1)
    return weights / weights[labels].mean()


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightedBatches(ShuffledBatches):
    """An epoch of the usual length, in which an image comes ``weights`` ``[N]`` times, rounded up or down."""

    weights: np.ndarray

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.seed, self.position()[0], 1])
        order = rng.permutation(self.images)
        ends = self.weights[order].cumsum()
        places = (np.arange(self.images) + rng.random()) * ends[-1] / self.images
        drawn = order[ends[:-1].searchsorted(places, side="right")]
        for batch in super().__iter__():
            yield drawn[batch].tolist()
