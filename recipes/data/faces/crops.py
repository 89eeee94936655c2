"""Cut aligned faces from a photo."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from fulgurite.data.alignment import arcface_template, estimate_similarity, warp_to_template
from fulgurite.data.images.decode import decode_upright, upright_size

_SPARE = 2  # a face is decoded at no less than this many times its size in the crop


def crop_face(photo: Image.Image, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Align the face with ``points`` ``[5, 2]`` to ``size`` = (H, W): uint8 ``[H, W, 3]``.

    A large face is reduced by averaging first. The warp alone would pick a few pixels, and their noise.
    """
    matrix = estimate_similarity(arcface_template(size), points)
    corners = np.array([[x, y, 1] for x in (0, size[1]) for y in (0, size[0])]) @ matrix.T
    factor = max(1, int(np.hypot(*matrix[0, :2])))
    start = (np.floor(corners.min(0)) - factor).clip(0, np.subtract(photo.size, 1)).astype(int)
    stop = (np.ceil(corners.max(0)) + factor).clip(start + 1, photo.size).astype(int)
    region = photo.reduce(factor, (*start.tolist(), *stop.tolist()))
    return warp_to_template(np.asarray(region), (points - start + 0.5) / factor - 0.5, size)


def decode_face(file: str | Path | IO[bytes], points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """As ``crop_face``, from a file, of which no more is decoded than the crop needs."""
    scale = _SPARE * np.hypot(*estimate_similarity(points, arcface_template(size))[0, :2])
    if scale > 0.5:
        return crop_face(decode_upright(file), points, size)
    height, width = upright_size(file)
    photo = decode_upright(file, (int(height * scale), int(width * scale)))
    return crop_face(photo, (points + 0.5) / round(width / photo.width) - 0.5, size)
