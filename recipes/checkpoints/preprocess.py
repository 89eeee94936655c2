"""What a model from elsewhere expects of its input."""

from collections.abc import Sequence
from dataclasses import dataclass

Levels = float | Sequence[float]  # of pixels from 0 to 255: one number, or red's, green's and blue's


@dataclass(frozen=True)
class Preprocess:
    """The model takes (pixel − ``mean``) / ``std``. None stands for what its file and family do not tell.

    Attributes:
        bgr: Whether it takes blue first.
        family: Whose model it is taken to be, for telling the user.
        shift: With ``scale``: the file starts with (input − shift) × scale, which its weights lack.
    """

    mean: Levels | None = None
    std: Levels | None = None
    bgr: bool | None = None
    family: str = ""
    shift: float = 0.0
    scale: float = 1.0
