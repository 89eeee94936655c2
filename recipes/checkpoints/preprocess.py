"""What a model from elsewhere expects of its input."""

from dataclasses import dataclass

Shares = float | list[float]  # one number, or red's, green's and blue's


@dataclass(frozen=True)
class Preprocess:
    """The model takes (pixel / 255 − ``mean``) / ``std``. None is what its file and family do not tell.

    Attributes:
        bgr: Whether it takes blue first.
        family: Whose model it is taken to be, for telling the user.
        shift: With ``scale``: the file starts with (input − shift) × scale, which its weights lack.
    """

    mean: Shares | None = None
    std: Shares | None = None
    bgr: bool | None = None
    family: str = ""
    shift: float = 0.0
    scale: float = 1.0
