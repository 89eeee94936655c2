"""Whether a set's images show faces, and how large, with as few downloads as can be.

The Viola-Jones detector that comes with OpenCV looks first. It finds nine in ten frontal faces but hardly a
tilted one, so where it finds too few, YuNet has the last word. That is downloaded only if there is doubt.
"""

import functools
import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from fulgurite.data.images.decode import UnreadableImageError, decode_upright

from ...errors import UserError
from . import yunet
from .detection import centre_and_side, detect_faces

Sample = Mapping[bytes, tuple[int, int]]  # image files, with their heights and widths

_COARSE, _MEDIUM, _FINE = 128, 320, 2048  # the longer sides at which a face is looked for
_MIN_VOTES, _MARGIN, _MIN_SCORE = 6, 24, 0.87
_MIN_FACE = 32  # pixels: a smaller one belongs to a person seen from afar
_ENOUGH, _DOUBT = 1 / 2, 1 / 4  # of the images


def face_shares(sample: Sample, *, only_large: bool, may_download: bool) -> list[float] | None:
    """The largest faces' shares of their images' longer sides. Empty unless half of the images have a face.

    None if there is no detector to tell.
    """
    shares = None
    if _cascade() is not None:
        shares = _shares(sample, functools.partial(_cascade_share, only_large=only_large), only_large, _DOUBT)
        if len(shares) >= _ENOUGH * len(sample):
            return shares
    is_in_doubt = shares is None or len(shares) >= _DOUBT * len(sample)
    if may_download and is_in_doubt:
        try:
            yunet.detector()
        except UserError as error:
            raise UserError(
                f"data.align=auto needs the face detector to tell whether these are photos of faces.\n{error}"
            ) from error
    elif not yunet.is_at_hand():
        return None if shares is None else []
    shares = _shares(sample, _yunet_share, only_large, _ENOUGH)
    return shares if len(shares) >= _ENOUGH * len(sample) else []


def _shares(
    sample: Sample, share_of: Callable[[Image.Image], float], only_large: bool, least: float
) -> list[float]:
    """Look until enough images have a face, or the share ``least`` of them is out of reach."""
    shares: list[float] = []
    for seen, (content, size) in enumerate(sample.items(), start=1):
        with suppress(UnreadableImageError):
            share = share_of(decode_upright(io.BytesIO(content), (_COARSE if only_large else _FINE,) * 2))
            shares += [share] * (share * max(size) >= _MIN_FACE)
        if len(shares) >= _ENOUGH * len(sample) or len(shares) + len(sample) - seen < least * len(sample):
            break
    return shares


def _yunet_share(photo: Image.Image) -> float:
    sides = [centre_and_side(face)[1] for face in detect_faces(photo) if face.score >= _MIN_SCORE]
    return max(sides, default=0) / max(photo.size)


def _cascade_share(photo: Image.Image, only_large: bool) -> float:
    """The share of the largest face, or 0. The coarsest look is also taken at the photo turned."""
    photo, looks = photo.convert("L"), [(_COARSE, quarters) for quarters in (0, 1, 3, 2)]
    if not only_large:
        looks.insert(1, (_MEDIUM, 0))
        if (fine := min(max(photo.size) // 2, _FINE)) > _MEDIUM:
            looks.append((fine, 0))
    for side, quarters in looks:
        size = [max(1, round(each * side / max(photo.size))) for each in photo.size]
        pixels = np.rot90(np.asarray(photo.resize((size[0], size[1]), Image.Resampling.BILINEAR)), quarters)
        boxes, _ = _cascade().detectMultiScale2(np.pad(pixels, _MARGIN, "edge"), 1.15, _MIN_VOTES - 1)
        if len(boxes):
            return float(boxes[:, 2].max() / side)
    return 0


@functools.cache
def _cascade() -> Any:
    """None if another of OpenCV's packages has overwritten ours: since 5.0, only the contrib ones have it."""
    file = Path(cv2.__file__).with_name("data") / "haarcascade_frontalface_alt2.xml"
    return cv2.CascadeClassifier(str(file)) if hasattr(cv2, "CascadeClassifier") and file.exists() else None
