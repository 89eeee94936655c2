"""What a gallery remembers of its model: where it is, how to feed it, and how to know it again."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...config.keys import is_within, key_of
from ...config.overrides import quote

_MODEL_KEYS = ("backbone", "preprocess", "augment", "mirror", "data.image_size", "data.fit")
_PLAIN = re.compile(r"\+{0,2}[a-z]\w*(\.[a-z]\w*)*=[^{}]*")  # no _target_, dict or interpolation


@dataclass(frozen=True)
class ModelRecord:
    """A gallery's model.

    Attributes:
        checkpoint: An absolute path, or a name such as ``sface``.
        overrides: Those that shaped its embeddings.
        fingerprint: Differs whenever the embeddings would.
        threshold: The cosine that the model comes with, if any.
    """

    checkpoint: str
    overrides: list[str]
    fingerprint: str
    threshold: float | None

    def __str__(self) -> str:
        return " ".join([f"checkpoint={self.checkpoint}", *self.overrides])

    @property
    def is_missing(self) -> bool:
        return Path(self.checkpoint).is_absolute() and not os.access(self.checkpoint, os.F_OK)

    def recall(self, typed: Sequence[str]) -> list[str]:
        """The overrides that open the model, less those that are typed. Another kind of file gets none."""
        given = {key_of(each): each.partition("=")[2].strip("'\"") for each in typed}
        if Path(given.get("checkpoint", self.checkpoint)).suffix != Path(self.checkpoint).suffix:
            return []
        remembered = [f"checkpoint={quote(self.checkpoint)}", *self.overrides]
        return [each for each in remembered if key_of(each) not in given]


def is_remembered(override: str) -> bool:
    """Whether a gallery keeps it. As in a checkpoint, nothing is kept that names code."""
    return _PLAIN.fullmatch(override) is not None and is_within(key_of(override), _MODEL_KEYS)
