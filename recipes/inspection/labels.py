"""Judge labels by embeddings: photos that do not fit their identity, and identities that are one.

An identity's centre is the normalised sum of its embeddings. Every level is taken from the set itself,
since models differ widely in the cosines that they give.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

_ROWS, _COLUMNS = 1024, 4096  # of the scores that exist at a time
_SEARCHED = 100_000
_NEIGHBOURS = 5  # an identity's fifth nearest is taken for a mere lookalike
# One identity's two centres lie this far from the lookalikes' cosine towards 1, and towards what is expected.
_TOWARDS_ONE, _TOWARDS_EXPECTED = 0.4, 0.7


class Suspects(NamedTuple):
    """Photos, the most suspect first. All are ``[N]``.

    Attributes:
        own: The cosine with the centre of the other photos of its identity.
        rivals: The other identity whose centre is nearest, at ``rival_cosines``.
    """

    photos: Tensor
    own: Tensor
    rivals: Tensor
    rival_cosines: Tensor
    likely: Tensor


class Twins(NamedTuple):
    """``pairs`` ``[P, 2]`` of identities, the most suspect first, and the ``cosines`` of their centres."""

    pairs: Tensor
    cosines: Tensor
    likely: Tensor


class Identities:
    """Unit ``embeddings`` ``[N, D]``, which may be a mapped file, with ``labels`` of two or more identities.

    Labels count from 0 without a gap. Memory holds a centre an identity, and a few numbers a photo.
    """

    def __init__(self, embeddings: np.ndarray, labels: np.ndarray) -> None:
        self.embeddings, self.labels = embeddings, torch.from_numpy(labels)
        self.sizes = self.labels.bincount()
        sums = torch.zeros(len(self.sizes), embeddings.shape[1])
        for rows, labels_of_rows in self._blocks():
            sums.index_add_(0, labels_of_rows, rows)
        self._lengths = sums.norm(dim=1)
        self.centres = normalize(sums, out=sums)

    def suspects(self) -> Suspects:
        """Rank the photos, except for those that are alone in their identity.

        A label is likely wrong if another identity is nearer, and the photo's own cosine is closer to that of
        strangers than to the usual one. The second condition spares a person who has two folders.

        Searching all centres is what takes time. So of a large set, only the photos that meet that condition
        are ranked, and as many of the next lowest as make ``_SEARCHED``.
        """
        total, (own, strangers) = self.centres.sum(0), torch.empty(2, len(self.labels))
        for start, (rows, labels) in zip(itertools.count(0, _ROWS), self._blocks()):
            centres, block = self.centres[labels], slice(start, start + _ROWS)
            own[block] = (normalize(centres * self._lengths[labels, None] - rows) * rows).sum(1)
            strangers[block] = (rows * (total - centres)).sum(1) / (len(self.sizes) - 1)
        photos = (self.sizes[self.labels] > 1).nonzero()[:, 0]
        is_low = own < (own[photos].median() + strangers[photos].median()) / 2
        count = max(_SEARCHED, int(is_low[photos].sum()))
        photos = photos[own[photos].argsort(stable=True)[:count]].sort().values
        cosines, rivals = self._search(lambda part: self._rows(part.numpy()), photos, self.labels, 1)
        own, cosines, rivals = own[photos], cosines[:, 0], rivals[:, 0]
        likely = (own < cosines) & is_low[photos]
        # The rival counts half: a photo of someone who has no folder has none that fits.
        order = _ranking(likely, cosines / 2 - own)
        return Suspects(*(column[order] for column in (photos, own, rivals, cosines, likely)))

    def twins(self) -> Twins:
        """Rank the pairs of an identity and one of its five nearest."""
        count, everyone = len(self.sizes), torch.arange(len(self.sizes))
        neighbours = min(_NEIGHBOURS, count - 1)
        cosines, others = self._search(lambda part: self.centres[part], everyone, everyone, neighbours)
        lookalike = cosines[:, -1].median()
        pairs = torch.stack([everyone[:, None].expand_as(others), others], 2).flatten(0, 1).sort(1).values
        distinct = np.unique((pairs[:, 0] * count + pairs[:, 1]).numpy(), return_index=True)[1]
        pairs, cosines = pairs[distinct], cosines.flatten()[distinct]
        lead = (_TOWARDS_EXPECTED * (self._expected(pairs) - lookalike)).clamp(_TOWARDS_ONE * (1 - lookalike))
        likely = cosines > lookalike + lead
        order = _ranking(likely, cosines)
        return Twins(pairs[order], cosines[order], likely[order])

    def typical(self, identity: int, count: int, without: int = -1) -> list[int]:
        """Up to ``count`` of the identity's photos, the nearest to its centre first."""
        photos = (self.labels == identity).nonzero()[:, 0]
        photos, centre = photos[photos != without], self.centres[identity]
        cosines = torch.cat([self._rows(part.numpy()) @ centre for part in photos.split(_ROWS)])
        return photos[cosines.argsort(descending=True, stable=True)[:count]].tolist()

    def _expected(self, pairs: Tensor) -> Tensor:
        """The cosine of two centres of one identity, with as many photos as these have."""
        sizes, lengths = self.sizes[self.sizes > 1], self._lengths[self.sizes > 1]
        if not len(sizes):
            return torch.zeros(len(pairs))
        same = ((lengths.square() - sizes) / (sizes * (sizes - 1))).median().clamp(min=0)  # of two photos
        return same / (same + (1 - same) / self.sizes[pairs]).prod(1).sqrt()

    def _search(
        self, rows_of: Callable[[Tensor], Tensor], which: Tensor, labels: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """``_nearest`` for the rows and labels at ``which``, a block at a time."""
        cosines, numbers = torch.empty(len(which), count), labels.new_empty(len(which), count)
        for start in tqdm(range(0, len(which), _ROWS), "Comparing", unit="block", delay=0.5, leave=False):
            part = which[block := slice(start, start + _ROWS)]
            cosines[block], numbers[block] = self._nearest(rows_of(part), labels[part], count)
        return cosines, numbers

    def _nearest(self, rows: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The cosines and numbers ``[B, count]`` of the centres nearest to ``rows``, other than their own."""
        cosines, numbers = rows.new_empty(len(rows), 0), labels.new_empty(len(rows), 0)
        for start in range(0, len(self.centres), _COLUMNS):
            scores = rows @ self.centres[start : start + _COLUMNS].T
            inside = ((labels >= start) & (labels < start + _COLUMNS)).nonzero()[:, 0]
            scores[inside, labels[inside] - start] = -math.inf
            best, places = scores.topk(min(count, scores.shape[1]))
            cosines, kept = torch.cat([cosines, best], 1).topk(count)
            numbers = torch.cat([numbers, places + start], 1).gather(1, kept)
        return cosines, numbers

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self.labels), _ROWS):
            yield self._rows(slice(start, start + _ROWS)), self.labels[start : start + _ROWS]

    def _rows(self, which: slice | np.ndarray) -> Tensor:
        return torch.tensor(self.embeddings[which])


def _ranking(likely: Tensor, suspicion: Tensor) -> Tensor:
    return torch.from_numpy(np.lexsort((-suspicion.numpy(), ~likely.numpy())))
