"""``data.align``: tell photos of faces from aligned crops, and from images of other things.

Only photos may cost a download. So this goes by the images' sizes, and by the Viola-Jones detector that comes
with OpenCV, which misses too many faces to align by, but enough are found to judge a set.
"""

import functools
import io
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image

from ..images.decode import UnreadableImageError, decode_upright, upright_size
from ..sources.files import ImageFiles

log = logging.getLogger(__name__)

Kind = Literal["photos", "crops", "other"]

SAMPLE = 11
_USUAL_CROPS = ((112, 112), (112, 96))
_MIN_SIDE, _MAX_CROP_SIDE = 48, 512
_MAX_CROP_ASPECT = 1.25
_FACE_IN_CROP = 0.65  # of the longer side: an aligned face has 0.85, and one of LFW's photos 0.45
_COARSE, _MEDIUM, _FINE = 128, 320, 2048  # the longer sides at which a face is looked for
_MIN_VOTES, _MARGIN = 6, 24
_CHOICES = {
    "photos": "photos, so their faces are found and aligned. data.align=false takes them as they are",
    "crops": "aligned crops, and used as they are. data.align=true finds and aligns their faces",
    "other": "no photos of faces, and used as they are. data.align=true finds and aligns faces",
}


@dataclass(frozen=True)
class Alignment:
    """Decides which sets are aligned.

    Attributes:
        align: The setting.
        size: Of the model's images, (H, W).
        trained_on: The kind of images that the model knows, if that is known.
    """

    align: bool | Literal["auto"]
    size: tuple[int, int]
    trained_on: Kind | None = None

    def applies_to(self, files: ImageFiles) -> bool:
        """Whether the faces of ``files`` are to be found and aligned. Under ``auto``, the log says which."""
        return self.kind_of(files) == "photos"

    def kind_of(self, files: ImageFiles) -> Kind | None:
        """What ``files`` are taken as. None if they are used as they are, without a look at them."""
        if self.align != "auto":
            return "photos" if self.align else None
        if self.trained_on == "other" or (files.names_are_indices and not files.packed_in) or not len(files):
            return None
        sample = []
        for index in np.unique(np.linspace(0, len(files) - 1, SAMPLE).round().astype(int)).tolist():
            with suppress(UnreadableImageError):
                sample.append(files.encoded(index))
        kind = self.judge(sample)
        if files.packed_in:  # made to be trained on as it is
            return "other" if kind == "photos" else kind
        log.info("The images in %s are taken as %s.", files.folder, _CHOICES[kind])
        return kind

    def judge(self, sample: Sequence[bytes]) -> Kind:
        """The kind of the set that these files are from. For a face model, what is no crop is a photo."""
        sizes = {}
        for content in sample:
            with suppress(UnreadableImageError):
                sizes[content] = upright_size(io.BytesIO(content))
        if not sizes:
            return "other"
        is_face_model, sides = self.trained_on in ("photos", "crops"), list(map(max, sizes.values()))
        is_small = np.median(sides) < _MIN_SIDE
        is_ready = 2 * sum(size in (self.size, *_USUAL_CROPS) for size in sizes.values()) > len(sizes)
        if is_small or (is_ready and is_face_model):
            return "crops" if is_face_model else "other"
        aspects = Counter(round(height / width, 2) for height, width in sizes.values())
        aspect, count = aspects.most_common(1)[0]
        may_be_crops = is_ready or (
            (aspect == 1 or (1 < aspect <= _MAX_CROP_ASPECT and count > 1))
            and count > 0.75 * len(sizes)
            and np.median(sides) <= _MAX_CROP_SIDE
        )
        if is_face_model and not may_be_crops:
            return "photos"
        if _cascade() is None:
            log.warning(
                "This OpenCV lacks the detector by which data.align=auto tells photos from crops. For photos "
                "of faces, set data.align=true. Or reinstall opencv-contrib-python-headless."
            )
            return "crops" if is_face_model else "other"
        shares = _face_shares(list(sizes), only_large=is_face_model or is_ready)
        if not shares:
            return "photos" if is_face_model else "other"
        if may_be_crops and np.median(shares) >= _FACE_IN_CROP:
            return "crops"
        return "other" if is_ready else "photos"


def _face_shares(sample: list[bytes], only_large: bool) -> list[float]:
    """The largest faces' shares of their images' sides. None at all unless half of the images have a face."""
    shares: list[float] = []
    for seen, content in enumerate(sample, start=1):
        with suppress(UnreadableImageError):
            photo = decode_upright(io.BytesIO(content), (_COARSE if only_large else _FINE,) * 2).convert("L")
            shares += filter(None, [_face_share(photo, only_large)])
        if 2 * len(shares) >= len(sample):
            return shares
        if 2 * (seen - len(shares)) > len(sample):
            break
    return []


def _face_share(photo: Image.Image, only_large: bool) -> float:
    """The share of the largest face, or 0. The coarsest look is also taken at the photo turned."""
    looks = [(_COARSE, quarters) for quarters in (0, 1, 3, 2)]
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
