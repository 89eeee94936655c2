"""The cosine that only a given share of strangers pass, estimated on the gallery's own people.

Each of them is a stranger to the rest. The few highest scores among them are mostly chance, and their plain
quantile lets several times the rate through. So an exponential tail is fitted to many more of the scores, in
Fisher's z = atanh(cosine), which has no upper end, and the threshold is read off that.
"""

import math
from typing import NamedTuple

import numpy as np

from .index import NOBODY, Index

MIN_PEOPLE = 20
_MAX_PROBES, _PROBES_A_PERSON, _PEOPLE_A_PROBE = 1000, 5, 8
_SCORES_A_PROBE = 2  # in the tail, on average
_CENSORED = 0.1  # of the tail, the top is only counted: one person under two names must not stretch it
_MAX_COSINE = 1 - 1e-7


class Tail(NamedTuple):
    """A stranger scores above z with ``count_at_start * exp(-(z - start) / scale)`` people, on average."""

    start: float
    scale: float
    count_at_start: float

    def threshold(self, false_match_rate: float) -> float:
        z = self.start + self.scale * math.log(self.count_at_start / false_match_rate)
        return math.ceil(math.tanh(z) * 1e6) / 1e6


def fit_tail(index: Index) -> Tail | None:
    """None if there are too few people."""
    people = len(index.names)
    if people < MIN_PEOPLE:
        return None
    scores = scores_as_strangers(index)
    size = _SCORES_A_PROBE * len(scores)
    top = np.sort(scores, None)[::-1][: size + 1].astype(np.float64)
    z = np.arctanh(top.clip(-_MAX_COSINE, _MAX_COSINE))
    excess, censored = z[:-1] - z[-1], math.ceil(_CENSORED * size)
    scale = np.minimum(excess, excess[censored]).sum() / (size - censored)  # the likeliest
    return Tail(float(z[-1]), float(scale), _SCORES_A_PROBE * people / (people - 1))


def scores_as_strangers(index: Index) -> np.ndarray:
    """For some faces, the cosines of the nearest other people, ``[N, 8]``. -inf fills what are lacking."""
    probes = _choose_probes(index.people)
    return index.search(index.embeddings(probes), _PEOPLE_A_PROBE, without=index.people[probes])[1]


def _choose_probes(people: np.ndarray) -> np.ndarray:
    """Draw faces evenly from the people, so that one with many photos does not stand for all."""
    faces = np.random.default_rng(0).permutation(np.flatnonzero(people != NOBODY))
    faces = faces[np.argsort(people[faces], kind="stable")]
    turn = np.arange(len(faces)) - np.searchsorted(people[faces], people[faces])
    order = np.argsort(turn + np.random.default_rng(1).random(len(faces)))
    return np.sort(faces[order[turn[order] < _PROBES_A_PERSON][:_MAX_PROBES]])
