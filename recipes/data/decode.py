"""From an image file of any common kind to upright RGB pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".tif", ".tiff"),
)
MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

Fit = Literal["crop", "pad", "stretch"]


class UnreadableImageError(Exception):
    """The file gives no picture. The message says why, without naming it."""


def decode_image(file: str | IO[bytes], size: tuple[int, int], fit: Fit = "stretch") -> np.ndarray:
    """Read an image, turn it upright as its EXIF tag says, and bring it to ``size`` = (H, W).

    An image of another shape loses its ends with ``fit="crop"``, and gets black bars with ``"pad"``.

    Returns:
        RGB as uint8, ``[H, W, 3]``.

    Raises:
        UnreadableImageError: The file is missing, damaged, or larger than ``MAX_PIXELS``.
    """
    with _opened(file) as image:
        if (image.format, image.mode, image.size[::-1]) == ("JPEG", "RGB", size) and not (
            "exif" in image.info or "xmp" in image.info
        ):
            return np.asarray(image)  # an aligned crop: nothing to turn, convert or resize
        image.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(_resize(_to_rgb(image), (size[1], size[0]), fit))


def upright_size(file: str | Path | IO[bytes]) -> tuple[int, int]:
    """Height and width once turned as the EXIF tag says, from the header. Raises ``UnreadableImageError``."""
    with _opened(file) as image:
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # some releases of Pillow turn its size
            width, height = (
                image.tag_v2[tag] for tag in (ExifTags.Base.ImageWidth, ExifTags.Base.ImageLength)
            )
        return (width, height) if _orientation(image) in _QUARTER_TURNS else (height, width)


def decode_upright(file: str | Path | IO[bytes], least: tuple[int, int] | None = None) -> Image.Image:
    """Read an image as RGB, turned as its EXIF tag says. Raises ``UnreadableImageError``.

    Args:
        file: The image.
        least: Height and width, upright, that the caller needs. A JPEG may then come at a half, a quarter
            or an eighth of its size, which is much quicker, but never smaller than this.
    """
    with _opened(file) as image:
        orientation = _orientation(image)
        if least:
            height, width = (max(1, side) for side in least)
            image.draft(None, (height, width) if orientation in _QUARTER_TURNS else (width, height))
        if orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def exif_orientation(file: str | Path | IO[bytes]) -> int:
    """The EXIF tag, from 1 (stored upright) to 8. Raises ``UnreadableImageError``."""
    with _opened(file) as image:
        return _orientation(image)


def _orientation(image: Image.Image) -> int:
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own method decodes the pixels


@contextmanager
def _opened(file: str | Path | IO[bytes]) -> Iterator[Image.Image]:
    """Whatever goes wrong within the block becomes an ``UnreadableImageError``."""
    try:
        # Pillow warns about odd metadata and large images; neither says which file, or needs the user.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it claims more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImageError("it is empty, or not an image") from None
    except MemoryError:  # no fault of this image
        raise
    except Exception as error:  # Pillow's decoders answer damage with a dozen kinds of exception
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def _resize(image: Image.Image, size: tuple[int, int], fit: Fit) -> Image.Image:
    """``size`` is Pillow's: width, height."""
    if fit == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    if fit == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    scale = min(size[0] / image.width, size[1] / image.height)  # ImageOps.pad rounds a thin image to nothing
    width, height = (max(1, round(side * scale)) for side in image.size)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    return image.resize((width, height), Image.Resampling.BILINEAR).crop(
        (left, top, left + size[0], top + size[1])
    )


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image.convert("RGB")
