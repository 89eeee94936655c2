"""Encode images as JPEG or PNG of one size, for ``pack``."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from fulgurite.data.images.rgb8 import needs_opencv

from ...data.faces.aligned import AlignedFiles
from ...data.images.resized import decode_aligned
from ...data.sources.files import ImageFiles
from ...settings import Fit


@dataclass(frozen=True)
class Encoder:
    """Brings images to one size, in a form that any reader decodes to the same RGB pixels.

    Attributes:
        size: ``(H, W)``.
        fit: For images of another shape.
        quality: Of a new JPEG. None makes PNGs, which lose nothing.
        workers: The most processes to use.
    """

    size: tuple[int, int]
    fit: Fit
    quality: int | None
    workers: int

    def encode(self, files: ImageFiles, points: np.ndarray | None, index: int) -> bytes:
        """Encode one of ``files``, aligned by ``points`` ``[N, 5, 2]`` if there are any."""
        if points is not None:
            return self._compress(decode_aligned(io.BytesIO(files.encoded(index)), points[index], self.size))
        pixels = files.read(index, self.size, self.fit)  # also of one that is kept: it may be cut short
        if isinstance(files, AlignedFiles):
            return self._compress(pixels)
        stored = files.encoded(index)
        return stored if self._needs_no_change(stored) else self._compress(pixels)

    def _needs_no_change(self, stored: bytes) -> bool:
        if not stored.startswith((b"\xff\xd8", b"\x89PNG")):
            return False
        with Image.open(io.BytesIO(stored)) as image:
            return (
                image.format in ("JPEG", "PNG")
                and (image.mode, image.height, image.width) == ("RGB", *self.size)
                and not (image.has_transparency_data or needs_opencv(image))
                and image.getexif().get(ExifTags.Base.Orientation, 1) not in range(2, 9)
            )

    def _compress(self, pixels: np.ndarray) -> bytes:
        image, file = Image.fromarray(pixels), io.BytesIO()
        if self.quality is None:
            image.save(file, "PNG")
        else:
            image.save(file, "JPEG", quality=self.quality, subsampling="4:4:4")
        return file.getvalue()
