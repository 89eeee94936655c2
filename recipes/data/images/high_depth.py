"""Decode files of more than 8 bits a sample, with OpenCV.

Pillow keeps only the high byte of colours, and misreads TIFFs of 32 unsigned bits or of big-endian floats.
"""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from .rgb8 import to_8_bits

_WHITE_IS_ZERO, _RGB_PHOTOMETRIC, _PLANES_APART = 0, 2, 2


def needs_opencv(image: Image.Image) -> bool:
    """Whether Pillow would misread this file, which is opened and not yet loaded."""
    modes = ("RGB", "RGBA", "I", "F") if image.format == "TIFF" else ("RGB", "RGBA")
    if image.mode not in modes or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return False
    decoding: Any = image.tile[0].args
    if image.format == "PNG":
        return ";16" in decoding
    if image.format == "JPEG2000":
        return _jpeg_2000_bits(image) > 8
    if image.format == "PPM":
        return isinstance(decoding, tuple) and decoding[-1] > 255
    return image.format == "TIFF" and is_high_depth_tiff(image.getexif())


def _jpeg_2000_bits(image: Any) -> int:
    """Read the first channel's bit depth from the code stream, since Pillow does not tell it."""
    place = image.fp.tell()
    image.fp.seek(0)
    marker = image.fp.read(2**20).partition(b"\xff\x4f\xff\x51")[2]
    image.fp.seek(place)
    return (marker[38] & 0x7F) + 1 if len(marker) > 38 else 8


def is_high_depth_tiff(tags: Mapping[int, Any]) -> bool:
    return bool(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)) > 8)


def decode_high_depth(data: bytes, tiff_tags: Mapping[int, Any] | None) -> Image.Image:
    """Decode to 8 bits. A TIFF comes upright, and other formats as they are stored."""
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
    return Image.fromarray(to_uint8(samples, tags))


def to_uint8(samples: np.ndarray, tiff_tags: Mapping[int, Any]) -> np.ndarray:
    """Scale to uint8, inverted where a TIFF says that zero is white, as scans of X-ray film do."""
    levels = to_8_bits(samples)
    return (
        255 - levels if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO else levels
    )
