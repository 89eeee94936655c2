"""Convert transparent pixels, and samples of more than 8 bits, to the 8-bit RGB that a viewer shows.

OpenCV decodes the latter. Pillow keeps only the high byte of colours, and misreads TIFFs of 32 unsigned bits
or of big-endian floats. It is imported only for such a file.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

DECODING = {  # for the notes of an exported model
    "orientation": "Turn the image upright as its EXIF tag says.",
    "transparency": "Blend onto white, or onto black if no level would then be below 224.",
    "over_8_bits": (
        "Scale the smallest range that holds the values (0 to 1 for floats, or 8, 10, 12, 14 or 16 bits) to "
        "0..255 if they span at least half of it. Otherwise stretch the lowest to 0 and the highest to 255. "
        "Lone outliers and non-finite values do not count, and 8-bit levels times 257 are divided by 257."
    ),
}
_NEARLY_WHITE = 224
_RANGES = (255, 1023, 4095, 16383, 65535)
_NO_DATA = 1e30  # maps mark their gaps with the largest float
_WHITE_IS_ZERO, _RGB_PHOTOMETRIC, _PLANES_APART = 0, 2, 2


def flatten(image: Image.Image) -> Image.Image:
    """Blend transparent parts onto white. White ink would vanish there, so it goes on black."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    shown = Image.new("RGB", rgba.size, "white")
    shown.paste(rgba, mask=rgba)
    if np.asarray(shown).min() >= _NEARLY_WHITE and rgba.getchannel("A").getbbox():
        shown = Image.new("RGB", rgba.size, "black")
        shown.paste(rgba, mask=rgba)
    return shown


def to_8_bits(samples: np.ndarray, tiff_tags: Mapping[int, Any] | None = None) -> np.ndarray:
    """Scale integers or floats ``[H, W]`` or ``[H, W, C]`` to uint8, by the rule in ``DECODING``.

    No common format says how many of its 16 bits a camera used, and a thermal frame spans only a few hundred
    of their levels. The colours share one scale, and a fourth channel is alpha.
    """
    if tiff_tags and tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        return 255 - to_8_bits(samples)  # as in scans of X-ray film
    if samples.ndim == 3 and samples.shape[2] == 4:
        opaque = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
        alpha = _scaled(samples[..., 3].astype(np.float32), 0, opaque)
        return np.dstack([to_8_bits(samples[..., :3]), alpha])
    is_float = samples.dtype.kind == "f"
    values = samples.astype(np.promote_types(samples.dtype, np.float32))
    valid = abs(values) < _NO_DATA
    if not valid.all():
        values[~valid] = values[valid].min() if valid.any() else 0
    if _are_8_bit_levels(values, full := 1 if is_float else _RANGES[-1]):
        return _scaled(values, 0, full)
    low, high = _extremes(values)
    full = next((top for top in ((1, *_RANGES) if is_float else _RANGES) if low >= 0 and high <= top), 0)
    if low == high or (full and high - low >= full / 2):
        return _scaled(values, 0, full or _RANGES[-1])
    return _scaled(values, low, high)


def _are_8_bit_levels(values: np.ndarray, full: int) -> bool:
    """Whether an editor has only widened an 8-bit image."""
    levels = values * (255 / full)
    return bool(abs(levels - levels.round().clip(0, 255)).max() < 1e-4 and levels.max() > 0.5)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, less dead and hot pixels: those far outside a median filter's range."""
    import cv2

    smooth = cv2.medianBlur(values.astype(np.float32, copy=False), 3)[1:-1, 1:-1]
    if smooth.size and (span := np.ptp(smooth)):
        values = values[(values >= smooth.min() - span) & (values <= smooth.max() + span)]
    return float(values.min()), float(values.max())


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    fractions = (np.nan_to_num(values).clip(black, white) - black) / (white - black)
    return (fractions * 255).round().astype(np.uint8)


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
    import cv2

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
    return Image.fromarray(to_8_bits(samples, tags))
