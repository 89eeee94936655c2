"""The record of its training data that a checkpoint holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ...errors import UserError
from ..tables.spellings import fold
from .digests import UNKNOWN, are_among, digest

VERSION = 1
_ARRAYS = ("images", "people", "held_out")
_empty = partial(np.empty, 0, np.int64)


def name_digests(names: Iterable[str]) -> np.ndarray:
    """Hash names, so that spellings of one get one digest: ``Ann_Lee`` and ``ann lee``."""
    plain = (fold(name.replace("_", " ")).encode(errors="surrogateescape") for name in names)
    return np.array([digest(name) for name in plain], np.int64)


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """What a model has been trained on, as digests, each int64 ``[N]``.

    Attributes:
        images: Of the images that this run, or any run that its weights come from, trained on.
        people: Of their identities' names, if those have no digits: another set numbers other people alike.
        held_out: Of the images that the latest run held out of its ``data.root``.
        is_sampled: ``images`` has only some of each class, which stand for all of it.
    """

    images: np.ndarray = field(default_factory=_empty)
    people: np.ndarray = field(default_factory=_empty)
    held_out: np.ndarray = field(default_factory=_empty)
    is_sampled: bool = False

    def extended(
        self, images: np.ndarray, people: Iterable[str], held_out: np.ndarray, is_sampled: bool
    ) -> Self:
        """The record after a further run."""
        names = name_digests(name for name in people if not any(map(str.isdigit, name)))
        return type(self)(
            np.union1d(self.images, images[images != UNKNOWN]),
            np.union1d(self.people, names),
            np.unique(held_out[held_out != UNKNOWN]),
            self.is_sampled or is_sampled,
        )

    def holdout_is_from(self, digests: np.ndarray) -> bool:
        """Whether the run's hold-out was drawn from this set, however it was moved, renamed or changed.

        A set that only shares a few images with the run's is another set.
        """
        held, trained = are_among(digests, self.held_out), are_among(digests, self.images)
        is_mostly_known = 2 * (held | trained).sum() > (digests != UNKNOWN).sum()
        has_most = 2 * are_among(self.held_out, digests).sum() > len(self.held_out)
        return bool(held.any() and trained.any() and (is_mostly_known or has_most))

    def state(self) -> dict[str, Any]:
        arrays = {name: torch.from_numpy(getattr(self, name)) for name in _ARRAYS}
        return {"version": VERSION, **arrays, "is_sampled": self.is_sampled}

    @classmethod
    def from_state(cls, state: object, file: Path) -> Self:
        """The arrays are copies, which do not keep a mapped ``file`` on the disk."""
        match state:
            case {"version": int(version)} if version > VERSION:
                raise UserError(f"{file} records its training data in version {version}. Upgrade fulgurite.")
            case {"is_sampled": bool(is_sampled)} if isinstance(state, Mapping):
                found = [state.get(name) for name in _ARRAYS]
                if all(
                    torch.is_tensor(each) and (each.dtype, each.ndim) == (torch.int64, 1) for each in found
                ):
                    images, people, held_out = (np.array(state[name].numpy()) for name in _ARRAYS)
                    return cls(images, people, held_out, is_sampled)
        raise UserError(f"{file} is damaged where it records its training data. Copy the file again.")
