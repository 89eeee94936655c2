"""``data.align``: tell photos of faces from aligned crops, and from images of other things."""

import io
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, upright_size

from ..sources.files import ImageFiles
from .presence import Sample, face_shares

log = logging.getLogger(__name__)

Kind = Literal["photos", "crops", "other"]

SAMPLE = 11
_USUAL_CROPS = ((112, 112), (112, 96))
_MIN_SIDE, _MAX_CROP_SIDE = 48, 512
_MAX_CROP_ASPECT = 1.25
_FACE_IN_CROP = 0.65  # of the longer side: an aligned face has 0.85, and one of LFW's photos 0.45
_CHOICES = {
    "photos": "photos, so their faces are found and aligned. data.align=false takes them as they are",
    "crops": "aligned crops, and used as they are. data.align=true finds and aligns their faces",
    "other": "no photos of faces, and used as they are. data.align=true finds and aligns faces",
    None: "they are. data.align=true finds and aligns faces",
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
        """What ``files`` are taken as. None if they are used as they are, whatever they show."""
        if self.align != "auto":
            return "photos" if self.align else None
        if (files.names_are_indices and not files.packed_in) or not len(files):
            return None
        kind = None
        if self.trained_on != "other":
            kind = self.judge(_spread_over(files), may_download=not files.packed_in)
        if files.packed_in:  # made to be trained on as it is
            return "other" if kind == "photos" else kind
        log.info("The images in %s are taken as %s.", files.folder, _CHOICES[kind])
        return kind

    def are_photos(self, contents: Sequence[bytes]) -> bool:
        """As ``judge``, but images that are ready for the model are not searched for faces."""
        return not self._is_ready(_with_sizes(contents)) and self.judge(contents) == "photos"

    def judge(self, contents: Sequence[bytes], *, may_download: bool = True) -> Kind | None:
        """The kind of the set that these files are from. For a face model, what is no crop is a photo.

        None if the set is used as it is in any case, and only a download could tell what it shows.
        """
        if not (sample := _with_sizes(contents)):
            return "other"
        is_face_model, is_ready = self.trained_on in ("photos", "crops"), self._is_ready(sample)
        side = np.median(list(map(max, sample.values())))
        if side < _MIN_SIDE or (is_ready and is_face_model):
            return "crops" if is_face_model else "other"
        aspects = Counter(round(height / width, 2) for height, width in sample.values())
        aspect, count = aspects.most_common(1)[0]
        may_be_crops = is_ready or (
            (aspect == 1 or (1 < aspect <= _MAX_CROP_ASPECT and count > 1))
            and count > 0.75 * len(sample)
            and side <= _MAX_CROP_SIDE
        )
        if is_face_model and not may_be_crops:
            return "photos"
        only_large = is_face_model or is_ready
        shares = face_shares(sample, only_large=only_large, may_download=may_download and not is_ready)
        if shares is None:
            return None
        if not shares:
            return "photos" if is_face_model else "other"
        if may_be_crops and np.median(shares) >= _FACE_IN_CROP:
            return "crops"
        return "other" if is_ready else "photos"

    def _is_ready(self, sample: Sample) -> bool:
        return 2 * sum(size in (self.size, *_USUAL_CROPS) for size in sample.values()) > len(sample)


def _spread_over(files: ImageFiles) -> list[bytes]:
    contents = []
    for index in np.unique(np.linspace(0, len(files) - 1, SAMPLE).round().astype(int)).tolist():
        with suppress(UnreadableImageError):
            contents.append(files.encoded(index))
    return contents


def _with_sizes(contents: Sequence[bytes]) -> Sample:
    sizes = {}
    for content in contents:
        with suppress(UnreadableImageError):
            sizes[content] = upright_size(io.BytesIO(content))
    return sizes
