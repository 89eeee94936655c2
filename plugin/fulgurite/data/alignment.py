"""Faces brought to the ArcFace template from five landmarks, as insightface's ``norm_crop`` does it.

The points are the eyes, the nose's tip and the mouth's corners, each pair left first as the picture shows it.
As complex numbers, a similarity transform without reflection is ``a·z + b``, and its fit a linear regression.
"""

from typing import IO

import cv2
import numpy as np

from .decode import UnreadableImageError, decode_upright, exif_orientation

ARCFACE_TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]],
    np.float32,
)
ORDER = "left eye, right eye, nose, left and right mouth corner, as the picture shows them"

# Other orders that tools write: where x1 y1 … x5 y5 then stand among the ten numbers.
_MISTAKES = {
    "have left and right, or x and y, swapped": (2, 3, 0, 1, 4, 5, 8, 9, 6, 7),
    "have the eyes swapped": (2, 3, 0, 1, 4, 5, 6, 7, 8, 9),
    "have the mouth's corners swapped": (0, 1, 2, 3, 4, 5, 8, 9, 6, 7),
    "are in the order x1 … x5 y1 … y5": (0, 5, 1, 6, 2, 7, 3, 8, 4, 9),
    "are in the order y1 … y5 x1 … x5": (5, 0, 6, 1, 7, 2, 8, 3, 9, 4),
    "start with the nose": (2, 3, 4, 5, 0, 1, 6, 7, 8, 9),
    "end with the nose": (0, 1, 2, 3, 8, 9, 4, 5, 6, 7),
}
_READINGS = np.array([range(10), *_MISTAKES.values()])
# By likeness(), a frontal face scores above 0.9, a full profile about 0.5, and a mirrored face 0.05.
_LEAST_LIKENESS, PLAINLY_A_FACE = 0.3, 0.75
_OVERHANG = 0.1  # of the image's side: detectors also place the points of a face that the edge cuts
_MAX_SIDE = 32766  # OpenCV 4 warps with 16-bit coordinates


def template(size: tuple[int, int]) -> np.ndarray:
    """Where the five points belong in a crop of ``size`` = (H, W): x, y as ``[5, 2]``.

    insightface defines 112×96, and squares of a multiple of 112 or of 128. Any other crop shows as large
    a copy of the 112×96 one as fits, in its middle, which is also what all but the last of those do.
    """
    height, width = size
    if height == width and height % 128 == 0 and height % 112:
        return (ARCFACE_TEMPLATE + np.array([8, 0])) * (height / 128)
    scale = min(height / 112, width / 96)
    return (ARCFACE_TEMPLATE.astype(np.float64) - 56) * scale + (width / 2, height / 2)


def similarity(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The turn, zoom and shift ``[2, 3]`` that take ``points`` nearest to ``target``, both ``[5, 2]``."""
    source, goal = _complex(points), _complex(target)
    centred = source - source.mean()
    a = np.vdot(centred, goal) / np.vdot(centred, centred)
    b = goal.mean() - a * source.mean()
    return np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def likeness(points: np.ndarray) -> np.ndarray:
    """The share of the template's variance that the fit of ``points`` ``[..., 5, 2]`` explains, or 0."""
    with np.errstate(all="ignore"):
        source, goal = (z - z.mean(-1, keepdims=True) for z in map(_complex, (points, ARCFACE_TEMPLATE)))
        share = abs(source.conj() @ goal) ** 2 / ((abs(source) ** 2).sum(-1) * (abs(goal) ** 2).sum())
    return np.where(share > 0, share, 0)


def fault_of(points: np.ndarray) -> str | None:
    """What keeps ``points`` ``[5, 2]`` from being a face, as words that follow "the landmarks"."""
    if not np.isfinite(points).all():
        return "are missing, or not all finite numbers"
    if (points == points[0]).all():
        return "are all one point"
    if abs(points).max() <= 2:
        return "are shares of the image's size, not pixels"
    scores = likeness(points.reshape(10)[_READINGS].reshape(-1, 5, 2))
    unexplained = 1 - scores
    if scores.max() > PLAINLY_A_FACE and unexplained[0] > max(3 * unexplained.min(), 0.1):
        return list(_MISTAKES)[scores.argmax() - 1]
    long, short = np.linalg.svd(points - points.mean(0), compute_uv=False)
    if short <= 0.02 * long:
        return "lie on one line"
    if scores[0] < _LEAST_LIKENESS:
        return "do not have the shape of a face"
    return None


def decode_aligned(
    file: str | IO[bytes], points: np.ndarray, size: tuple[int, int] = (112, 112)
) -> np.ndarray:
    """Read an image and cut its face out: bilinear, and black where the crop leaves the image.

    Args:
        file: The image.
        points: x, y as ``[5, 2]``, in the image once turned as its EXIF tag says. The first pixel's
            centre is 0, 0.
        size: ``(H, W)``.

    Returns:
        RGB as uint8, ``[H, W, 3]``.

    Raises:
        UnreadableImageError: The file gives no picture, or the points are not those of a face in it.
    """
    points = np.asarray(points, np.float64)
    if points.shape != (5, 2):
        raise ValueError(f"points must be five rows of x, y, but have the shape {list(points.shape)}")
    if fault := fault_of(points):
        raise UnreadableImageError(f"its landmarks {fault}")
    matrix = similarity(points, template(size))
    is_tipped = matrix[0, 0] < 0.5 * np.hypot(*matrix[0, :2])  # by more than 60°
    if is_tipped and exif_orientation(file) != 1:
        raise UnreadableImageError("its landmarks seem to be from before it was turned as its EXIF tag says")
    image = decode_upright(file)
    if max(image.size) > _MAX_SIDE:
        raise UnreadableImageError(f"a side of over {_MAX_SIDE:,} pixels cannot be aligned")
    from_middle = (points + 0.5) / image.size - 0.5
    if abs(from_middle).max() > 0.5 + _OVERHANG or abs(from_middle.mean(0)).max() > 0.5:
        raise UnreadableImageError(
            f"its landmarks lie outside it, at {image.width} pixels wide and {image.height} high"
        )
    return cv2.warpAffine(np.asarray(image), matrix, (size[1], size[0]))


def _complex(points: np.ndarray) -> np.ndarray:
    return points @ np.array([1, 1j])
