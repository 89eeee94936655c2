"""Decode an image file of any common format to upright RGB pixels, as a viewer shows them."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ..lfs import POINTER_BYTES
from .formats import RAW_FILE, RAW_SUFFIXES, pillow_formats, unreadable_reason
from .rgb8 import decode_high_depth, flatten, is_high_depth_tiff, needs_opencv, to_8_bits

MAX_PIXELS = 150_000_000
_SMALL = 2**24
# A JPEG takes a bit for 8×8 pixels at least. A PNG takes one for each, and deflate packs 1,032 to one.
_MOST_PIXELS_A_BYTE = {"JPEG": 8 * 64, "MPO": 8 * 64, "PNG": 8 * 1032}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message says why, without naming the file."""


def upright_size(file: str | Path | IO[bytes]) -> tuple[int, int]:
    """Height and width once turned as the EXIF tag says, from the header. Raises ``UnreadableImageError``."""
    with open_image(file) as image:
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # some releases of Pillow turn its size
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        return (width, height) if _orientation(image) in QUARTER_TURNS else (height, width)


def decode_upright(file: str | Path | IO[bytes], min_size: tuple[int, int] | None = None) -> Image.Image:
    """Read an image as RGB, turned as its EXIF tag says. Raises ``UnreadableImageError``.

    With ``min_size``, an upright (H, W), a JPEG may come at a half, a quarter or an eighth of its size,
    which is much quicker, but never smaller than that.
    """
    with open_image(file) as image:
        if min_size:
            height, width = (max(1, side) for side in min_size)
            image.draft(None, (height, width) if _orientation(image) in QUARTER_TURNS else (width, height))
        return to_upright_rgb(image)


def exif_orientation(file: str | Path | IO[bytes]) -> int:
    """The EXIF tag, from 1 (stored upright) to 8. Raises ``UnreadableImageError``."""
    with open_image(file) as image:
        return _orientation(image)


def _orientation(image: Image.Image) -> int:
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own method decodes the pixels


@contextmanager
def open_image(file: str | Path | IO[bytes]) -> Iterator[Image.Image]:
    """Open an image. Whatever goes wrong within the block becomes an ``UnreadableImageError``."""
    try:
        # Pillow warns about odd metadata and large images; neither says which file, or needs the user.
        with (
            warnings.catch_warnings(action="ignore"),
            Path(file).open("rb") if isinstance(file, str | Path) else nullcontext(file) as stream,
            _identify(stream, Path(str(getattr(stream, "name", ""))).suffix.lower()) as image,
        ):
            _check_size(*image.size)
            _check_length(image, stream)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it claims more than {MAX_PIXELS:,} pixels") from None
    except MemoryError:  # no fault of this image
        raise
    except Exception as error:  # Pillow's decoders answer damage with a dozen kinds of exception
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def _identify(stream: IO[bytes], suffix: str) -> Image.Image:
    try:
        image = Image.open(stream, formats=pillow_formats())
    except UnidentifiedImageError:
        stream.seek(0)
        start = stream.read(POINTER_BYTES)
        if start.startswith(_TIFF_STARTS) and suffix not in RAW_SUFFIXES:
            return _tiff_beyond_pillow(stream)
        raise ValueError(unreadable_reason(start, suffix)) from None
    if image.format == "TIFF" and (suffix in RAW_SUFFIXES or _starts_with_a_thumbnail(image.getexif())):
        raise ValueError(RAW_FILE)
    return image


def _starts_with_a_thumbnail(tags: Mapping[int, Any]) -> bool:
    """Whether a TIFF does, as most RAW files do. Pillow would give it as the photo."""
    return bool(tags.get(ExifTags.Base.NewSubfileType, 0) & 1) and ExifTags.Base.SubIFDs in tags


def _tiff_beyond_pillow(stream: IO[bytes]) -> Image.Image:
    """Decode a TIFF that Pillow cannot open, such as one of float colours or of doubles."""
    stream.seek(0)
    header = stream.read(16)
    is_bigtiff = b"+" in header[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_bigtiff else header[:8])
    stream.seek(tags.next)
    tags.load(stream)
    if not is_high_depth_tiff(tags):
        raise ValueError("it is a damaged TIFF, or one of a kind that is not read")
    _check_size(tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
    stream.seek(0)
    return decode_high_depth(stream.read(), tags)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _check_length(image: Image.Image, stream: IO[bytes]) -> None:
    """Refuse a large image whose file is too short to hold it, before memory is taken for it."""
    if (pixels := image.width * image.height) > _SMALL and image.format in _MOST_PIXELS_A_BYTE:
        place, length = stream.tell(), stream.seek(0, os.SEEK_END)
        stream.seek(place)
        if pixels > length * _MOST_PIXELS_A_BYTE[image.format]:
            raise ValueError(f"it claims {image.width}×{image.height} pixels, but has only {length:,} bytes")


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Load an open file as upright 8-bit RGB."""
    tags = dict(image.getexif()) if image.format == "TIFF" else None
    if needs_opencv(image):
        image = _through_opencv(image, tags)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        samples = np.asarray(image)
        levels = to_8_bits(samples, tags)
        if "transparency" in image.info:
            levels = np.dstack([levels, np.uint8(255) * (samples != image.info["transparency"])])
        image = Image.fromarray(levels)
    return flatten(image)


def _through_opencv(image: Any, tiff_tags: Mapping[int, Any] | None) -> Image.Image:
    image.fp.seek(0)
    data = image.fp.read()
    if image.format == "PNG":
        image.load()  # for damage, Pillow has words where OpenCV prints its own
    decoded = decode_high_depth(data, tiff_tags)
    if tiff_tags is None:
        decoded.getexif()[ExifTags.Base.Orientation] = _orientation(image)
    return decoded
