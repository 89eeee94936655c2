"""Choose the face that a photo is of."""

from collections.abc import Sequence

import numpy as np

from .detection import Face, centre_and_side


def prominence(faces: Sequence[Face], size: tuple[int, int]) -> np.ndarray:
    """How much each face stands out in a photo of ``size`` = (H, W): by being large, central and clear."""
    centres, sides = map(np.array, zip(*map(centre_and_side, faces), strict=True))
    off_centre = np.hypot(*(centres / size[::-1] - 0.5).T)
    return np.log(sides) - 2 * off_centre + 3 * np.array([face.score for face in faces])


def choose_face(faces: Sequence[Face], size: tuple[int, int]) -> Face | None:
    """The most prominent face of a photo of ``size`` = (H, W), or None if it has none."""
    return faces[int(prominence(faces, size).argmax())] if faces else None
