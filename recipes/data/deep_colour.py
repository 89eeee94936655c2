"""Colour files of more than 8 bits a sample. Pillow keeps only their high byte, so OpenCV decodes them."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from .tones import to_8_bits

_RGB_PHOTOMETRIC, _PLANES_APART = 2, 2


def is_deep_colour(image: Image.Image) -> bool:
    """Whether this is such a file, opened and not yet loaded."""
    if image.mode not in ("RGB", "RGBA") or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return False
    decoding: Any = image.tile[0].args
    if image.format == "PNG":
        return ";16" in decoding
    if image.format == "PPM":
        return isinstance(decoding, tuple) and decoding[-1] > 255
    return image.format == "TIFF" and is_deep_tiff(image.getexif())


def is_deep_tiff(tags: Mapping[int, Any]) -> bool:
    return bool(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)) > 8)


def decode_deep(data: bytes, tiff_tags: Mapping[int, Any] | None) -> Image.Image:
    """The 8-bit picture. A TIFF comes upright, and other formats as they are stored."""
    tags = tiff_tags or {}
    channels = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    is_rgb = tags.get(ExifTags.Base.PhotometricInterpretation) == _RGB_PHOTOMETRIC
    if channels > 1 and (not is_rgb or tags.get(ExifTags.Base.PlanarConfiguration) == _PLANES_APART):
        raise ValueError(f"its {channels} bands are not interleaved RGB. Save it as grey or RGB")
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("it is damaged, or its samples are of a kind that is not read")
    if samples.ndim == 3:
        is_band = tags.get(ExifTags.Base.ExtraSamples) in (0, (0,))  # such as infrared, and no alpha
        samples = samples[..., [2, 1, 0, 3][: 3 if is_band else samples.shape[2]]]
    return Image.fromarray(to_8_bits(samples))
