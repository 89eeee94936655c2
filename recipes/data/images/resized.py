"""Decode an image file to the size that a model takes: stretched, cropped, padded or aligned."""

from typing import IO

import numpy as np
from PIL import Image, ImageOps

from fulgurite.data.alignment import align_face, arcface_template, estimate_similarity, landmark_problem
from fulgurite.data.images.decode import (
    UnreadableImageError,
    decode_upright,
    exif_orientation,
    open_image,
    to_upright_rgb,
)

from ...settings import Fit


def decode_image(file: str | IO[bytes], size: tuple[int, int], fit: Fit = "stretch") -> np.ndarray:
    """Read an image, turn it upright and bring it to ``size`` = (H, W): RGB as uint8, ``[H, W, 3]``.

    An image of another shape loses its ends with ``fit="crop"``, and gets black bars with ``"pad"``.
    Raises ``UnreadableImageError`` if the file is missing, damaged, or larger than ``MAX_PIXELS``.
    """
    with open_image(file) as image:
        may_be_turned = "exif" in image.info or "xmp" in image.info
        if (image.format, image.mode, image.size[::-1]) == ("JPEG", "RGB", size) and not may_be_turned:
            return np.asarray(image)  # an aligned crop: nothing to turn, convert or resize
        image.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes at a fraction of its size
        return np.asarray(_resize(to_upright_rgb(image), (size[1], size[0]), fit))


def _resize(image: Image.Image, size: tuple[int, int], fit: Fit) -> Image.Image:
    """Stretch, crop or pad to ``size``, which is Pillow's: width, height."""
    if fit == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    if fit == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    scale = min(size[0] / image.width, size[1] / image.height)  # ImageOps.pad rounds a thin image to nothing
    width, height = (max(1, round(side * scale)) for side in image.size)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return resized.crop((left, top, left + size[0], top + size[1]))


def decode_aligned(
    file: str | IO[bytes], points: np.ndarray, size: tuple[int, int] = (112, 112)
) -> np.ndarray:
    """Read an image and align its face to ``size`` = (H, W), as ``align_faces`` does: uint8 ``[H, W, 3]``.

    ``points`` are x, y as ``[5, 2]``, in the image once turned as its EXIF tag says. Raises
    ``UnreadableImageError``, also if they are not those of a face in it.
    """
    points = np.asarray(points, np.float64)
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
