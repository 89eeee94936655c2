"""Choose the face that a photo is of. The weights were fitted on LFW."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np

from .detection import Face, centre_and_side

Embed = Callable[[np.ndarray], np.ndarray]  # from uint8 [N, H, W, 3] to unit vectors [N, D]

_OFF_CENTRE, _SCORE = 0.6, 2.2
_BY_MODEL, _BY_THUMBNAILS = 3.0, 1.0
_THUMBNAIL, _CELL, _DIRECTIONS = (56, 56), 4, np.arange(8) * np.pi / 4
_COLOURS, _NOISE = 0.15, 2  # their share beside the edges; the grey levels a pixel that make no edge


def prominence(faces: Sequence[Face], size: tuple[int, int]) -> np.ndarray:
    """How much each face stands out in a photo of ``size`` = (H, W): by being large, central and clear."""
    centres, sides = map(np.array, zip(*map(centre_and_side, faces), strict=True))
    off_centre = np.hypot(*(centres / size[::-1] - 0.5).T)
    return np.log(sides) - _OFF_CENTRE * off_centre + _SCORE * np.array([face.score for face in faces])


def choose_face(faces: Sequence[Face], size: tuple[int, int]) -> Face | None:
    """The most prominent face of a photo of ``size`` = (H, W), or None if it has none."""
    return faces[int(prominence(faces, size).argmax())] if faces else None


def agreement(photos: Iterable[np.ndarray], witnesses: int, embed: Embed | None) -> list[np.ndarray]:
    """What each face gains in prominence by being in a person's other photos too.

    Args:
        photos: Two or more, each as the crops of its faces, uint8 ``[n, H, W, 3]``.
        witnesses: How many of the first photos the others are compared with. Only these are kept in memory.
        embed: A face model. Without one, thumbnails are compared, which only settles close calls.
    """
    vectors = map(embed or _thumbnails, photos)
    first, gains = list(itertools.islice(vectors, witnesses)), []
    for index, own in enumerate(itertools.chain(first, vectors)):
        others = [other for place, other in enumerate(first) if place != index]
        likeness = np.mean([(own @ other.T).max(1) for other in others], axis=0)
        gains.append(np.nan_to_num(likeness) * (_BY_MODEL if embed else _BY_THUMBNAILS))
    return gains


def _thumbnails(crops: np.ndarray) -> np.ndarray:
    """Unit vectors of each face's coarse colours and edges, which are the same for its mirror image."""
    small = np.array([cv2.resize(crop, _THUMBNAIL, interpolation=cv2.INTER_AREA) for crop in crops], float)
    grey = small.mean(3)
    colours, edges = _cells(small + small[:, :, ::-1]), _edges(grey) + _edges(grey[:, :, ::-1])
    return np.hstack([_COLOURS**0.5 * _standardised(colours), (1 - _COLOURS) ** 0.5 * _standardised(edges)])


def _edges(grey: np.ndarray) -> np.ndarray:
    """Histograms of the gradients' directions, which change less with the light than the pixels do."""
    down, right = np.gradient(grey, axis=(1, 2))
    slopes = right[..., None] * np.cos(_DIRECTIONS) + down[..., None] * np.sin(_DIRECTIONS)
    cells = np.sqrt(_cells(slopes.clip(min=0) ** 2))
    return cells / (np.linalg.norm(cells, axis=3, keepdims=True) + _NOISE)


def _cells(images: np.ndarray) -> np.ndarray:
    count, height, width, channels = images.shape
    return images.reshape(count, height // _CELL, _CELL, width // _CELL, _CELL, channels).mean((2, 4))


def _standardised(images: np.ndarray) -> np.ndarray:
    levels = images.reshape(len(images), -1)
    levels = levels - levels.mean(1, keepdims=True)
    return levels / np.linalg.norm(levels, axis=1, keepdims=True).clip(min=1e-6)
