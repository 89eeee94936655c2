"""A loader worker's part: pass a plain JPEG on to the GPU, and decode or refuse any other file."""

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from . import nvjpeg
from .decode import MAX_PIXELS, QUARTER_TURNS, decode_upright, exif_orientation
from .jpeg import plain_jpeg

log = logging.getLogger(__name__)

_named: set[str] = set()


@dataclass(slots=True, eq=False)
class ScreenedImage:
    """A file that is fit for ``EncodedImages``. ``height`` and ``width`` are those of the upright image."""

    name: str
    file: bytes
    height: int
    width: int
    orientation: int = 1  # the EXIF turn that is still to be made
    pixels: np.ndarray | None = None  # upright RGB, [H, W, 3]; None if the file is left to the GPU


def screen_image(file: bytes, name: str = "", *, for_gpu: bool | None = None) -> ScreenedImage:
    """Check a plain JPEG's header, or decode any other file. Raises ``UnreadableImageError``.

    Args:
        file: The file's bytes.
        name: What the log calls it, such as its path.
        for_gpu: False decodes plain JPEGs too. That is the default without a GPU or without nvJPEG.
    """
    jpeg = plain_jpeg(file) if (nvjpeg.is_available() if for_gpu is None else for_gpu) else None
    if jpeg is None or jpeg.height * jpeg.width > MAX_PIXELS:
        pixels = decode_pixels(file, name)
        return ScreenedImage(name, file, pixels.shape[0], pixels.shape[1], pixels=pixels)
    tag = exif_orientation(io.BytesIO(file)) if jpeg.may_be_turned else 1
    height, width = (jpeg.width, jpeg.height) if tag in QUARTER_TURNS else (jpeg.height, jpeg.width)
    picture = file if jpeg.length == len(file) else file[: jpeg.length]
    return ScreenedImage(name, picture, height, width, int(tag) if tag in range(1, 9) else 1)


def decode_pixels(file: bytes, name: str) -> np.ndarray:
    """Upright RGB as uint8, ``[H, W, 3]``. Raises ``UnreadableImageError``."""
    stream = io.BytesIO(file)
    stream.name = name  # its suffix tells a camera's RAW file from a TIFF
    return np.asarray(decode_upright(stream))


def name_once(reasons: Mapping[str, str], outcome: str = "Skipping") -> None:
    """Log each unreadable file that this process has not named yet."""
    for name, reason in reasons.items():
        if name not in _named:
            _named.add(name)
            log.warning("%s %s: %s.", outcome, name, reason)
