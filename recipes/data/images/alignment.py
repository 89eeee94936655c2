"""Decodes an image file and aligns its face by five landmarks."""

from typing import IO

import numpy as np

from fulgurite.data.alignment import align_face, arcface_template, estimate_similarity, landmark_problem

from .decode import UnreadableImageError, decode_upright, exif_orientation


def decode_aligned(
    file: str | IO[bytes], points: np.ndarray, size: tuple[int, int] = (112, 112)
) -> np.ndarray:
    """Read an image and cut its face out, as ``align_faces`` does.

    Args:
        file: The image.
        points: x, y as ``[5, 2]``, in the image once turned as its EXIF tag says.
        size: ``(H, W)``.

    Returns:
        RGB as uint8, ``[H, W, 3]``.

    Raises:
        UnreadableImageError: The file gives no picture, or the points are not those of a face in it.
    """
    points = np.asarray(points, np.float64)
    if points.shape != (5, 2):
        raise ValueError(f"points must be five rows of x, y, but have the shape {list(points.shape)}")
    if problem := landmark_problem(points):
        raise UnreadableImageError(f"its landmarks {problem}")
    matrix = estimate_similarity(points, arcface_template(size))
    is_tipped = matrix[0, 0] < 0.5 * np.hypot(*matrix[0, :2])  # by more than 60°
    if is_tipped and exif_orientation(file) != 1:
        raise UnreadableImageError("its landmarks seem to be from before it was turned as its EXIF tag says")
    try:
        return align_face(np.asarray(decode_upright(file)), points, size)
    except ValueError as error:
        raise UnreadableImageError(str(error)) from None
