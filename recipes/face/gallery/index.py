"""Named embeddings, and an exact search among them that holds a few thousand at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

_ROWS, _QUERIES = 4096, 1024  # scored at once
NOBODY = -1


class Rows(Protocol):
    """Unit embeddings ``[N, D]`` in float32: an array, or a part of a file."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


class Index:
    """Embeddings in blocks that are never joined, since the first may be larger than memory.

    Attributes:
        names: Of the people, each with a face or more.
        people: Each face's place in ``names``, int32 ``[N]``, or ``NOBODY`` once it is removed.
        digests: Of each face's image, int64 ``[N]``, or 0 if it came as an embedding.
    """

    def __init__(self, embedding_size: int) -> None:
        self.embedding_size = embedding_size
        self.names: dict[str, int] = {}
        self.people, self.digests = np.empty(0, np.int32), np.empty(0, np.int64)
        self._blocks: list[Rows] = []

    def __len__(self) -> int:
        return int(np.count_nonzero(self.people != NOBODY))

    def add(self, names: Sequence[str], embeddings: Rows, digests: np.ndarray) -> None:
        people = np.fromiter((self.names.setdefault(name, len(self.names)) for name in names), np.int32)
        self.people = np.concatenate([self.people, people])
        self.digests = np.concatenate([self.digests, digests])
        if self._blocks and len(self._blocks[-1]) + len(embeddings) <= _ROWS:
            embeddings = np.concatenate([self._blocks.pop()[:], embeddings[:]])
        self._blocks.append(embeddings)

    def remove(self, name: str) -> int:
        """Give how many faces the person had."""
        person = self.names.pop(name)
        is_theirs = self.people == person
        self.people = np.where(is_theirs, NOBODY, self.people - (self.people > person)).astype(np.int32)
        self.names = {name: place for place, name in enumerate(self.names)}
        return int(is_theirs.sum())

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The people and the embeddings of the faces that remain, in order."""
        start = 0
        for block in self._blocks:
            for offset in range(0, len(block), _ROWS):
                embeddings = block[offset : offset + _ROWS]
                people, start = self.people[start : start + len(embeddings)], start + len(embeddings)
                if (kept := people != NOBODY).any():
                    yield (people, embeddings) if kept.all() else (people[kept], embeddings[kept])

    def embeddings(self, faces: np.ndarray) -> np.ndarray:
        """Those at these places, which must be in rising order."""
        parts, start = [np.empty((0, self.embedding_size), np.float32)], 0
        for block in self._blocks:
            inside = faces[(faces >= start) & (faces < start + len(block))] - start
            parts += [block[row : row + 1] for row in inside]
            start += len(block)
        return np.concatenate(parts)

    def search(
        self, queries: np.ndarray, k: int = 1, without: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find each query's ``k`` nearest people, each scored by their nearest face.

        Args:
            queries: Unit embeddings ``[Q, D]``.
            without: For each query, a person to pass over.

        Returns:
            The people and their cosines, ``[Q, k]``, the nearest first. -inf fills what people are lacking.
        """
        found = np.full((len(queries), k), NOBODY, np.int32)
        best = np.full((len(queries), k), -np.inf, np.float32)
        for people, embeddings in self.chunks() if len(queries) else ():
            for start in range(0, len(queries), _QUERIES):
                scores = queries[start : start + _QUERIES] @ embeddings.T
                gaining = np.flatnonzero(scores.max(1) > best[start : start + _QUERIES, -1])  # soon few
                scores, rows = scores[gaining], gaining + start
                if without is not None:
                    scores[without[rows, None] == people] = -np.inf
                found[rows], best[rows] = _nearest_people(
                    np.hstack([found[rows], np.broadcast_to(people, scores.shape)]),
                    np.hstack([best[rows], scores]),
                    k,
                )
        return found, np.minimum(best, 1)


def _nearest_people(people: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Take each row's ``k`` best scores of different people, ``[Q, k]``. It overwrites ``scores``."""
    found, best, rows = people[:, :k].copy(), scores[:, :k].copy(), np.arange(len(scores))
    for rank in range(k):
        places = scores.argmax(1)
        found[:, rank], best[:, rank] = people[rows, places], scores[rows, places]
        if rank < k - 1:
            scores[people == found[:, rank, None]] = -np.inf
    return found, best
