"""The images and pairs that a face model is scored on."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..data.sources.files import ImageFiles
from ..errors import UserError
from .pairs import Pair, draw_pairs

log = logging.getLogger(__name__)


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
    def drawn(cls, names: list[str], identities: np.ndarray, seed: int) -> "Verification":
        pairs, same = draw_pairs(identities, seed)
        return cls(names, torch.from_numpy(identities), torch.from_numpy(pairs), torch.from_numpy(same))

    @classmethod
    def of_files(
        cls, files: ImageFiles, readable: list[int], pairs: list[Pair] | None, *, labelled: bool, seed: int
    ) -> "Verification":
        """Pair up the ``readable`` ones of ``files``: as ``pairs`` says, or without it by a draw."""
        names, identities = [files.name(index) for index in readable], files.labels[readable]
        if pairs is None:
            return cls.drawn(names, identities, seed)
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
        same = int(self.same.sum())
        if not self.has_both_outcomes:
            raise UserError(
                f"{source} gives {same} same and {len(self.same) - same} different pairs to verify.\n"
                "Both kinds are needed: two or more identities, and two or more images of one of them."
            )


def linked_people(files: ImageFiles, same_pairs: np.ndarray) -> ImageFiles:
    """Label ``files`` by the connected components of ``same_pairs`` ``[P, 2]``, under no folder's name."""
    first, second = same_pairs.reshape(-1, 2).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(files), len(files)))
    people = connected_components(graph, directed=False)[1]
    return ImageFiles(
        files.folder, ((files.name(index), f"/{person}") for index, person in enumerate(people))
    )
