"""Choose the face that a photo is of. The weights were fitted on LFW."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from .detection import Face, centre_and_side

Embed = Callable[[np.ndarray], np.ndarray]  # from uint8 [N, H, W, 3] to unit vectors [N, D]

_OFF_CENTRE, _SCORE = 0.6, 2.2
_BY_MODEL, _BY_THUMBNAILS = 3.0, 0.6
_THUMBNAIL = (14, 14)


def prominence(faces: Sequence[Face], size: tuple[int, int]) -> np.ndarray:
    """How much each face stands out in a photo of ``size`` = (H, W): by being large, central and clear."""
    centres, sides = map(np.array, zip(*map(centre_and_side, faces), strict=True))
    off_centre = np.hypot(*(centres / size[::-1] - 0.5).T)
    return np.log(sides) - _OFF_CENTRE * off_centre + _SCORE * np.array([face.score for face in faces])


def choose_face(faces: Sequence[Face], size: tuple[int, int]) -> Face | None:
    """The most prominent face of a photo of ``size`` = (H, W), or None if it has none."""
    return faces[int(prominence(faces, size).argmax())] if faces else None


def agreement(photos: Sequence[np.ndarray], witnesses: int, embed: Embed | None) -> list[np.ndarray]:
    """What each face gains in prominence by being in a person's other photos too.

    Args:
        photos: Two or more, each as the crops of its faces, uint8 ``[n, H, W, 3]``.
        witnesses: How many of the first photos the others are compared with.
        embed: A face model. Without one, thumbnails are compared, which only settles close calls.
    """
    vectors = [(embed or _thumbnails)(crops) for crops in photos]
    gains = []
    for index, own in enumerate(vectors):
        others = [other for place, other in enumerate(vectors[:witnesses]) if place != index]
        likeness = np.mean([(own @ other.T).max(1) for other in others], axis=0)
        gains.append(np.nan_to_num(likeness) * (_BY_MODEL if embed else _BY_THUMBNAILS))
    return gains


def _thumbnails(crops: np.ndarray) -> np.ndarray:
    small = np.array([cv2.resize(crop, _THUMBNAIL, interpolation=cv2.INTER_AREA) for crop in crops], float)
    levels = (small + small[:, :, ::-1]).reshape(len(crops), -1)
    levels -= levels.mean(1, keepdims=True)
    return levels / np.linalg.norm(levels, axis=1, keepdims=True).clip(min=1e-6)
