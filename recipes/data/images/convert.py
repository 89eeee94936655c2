"""Convert a path, bytes, PIL image, array or tensor to the pixels that its file would give."""

import io
import os
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps

from fulgurite.data.images.decode import UnreadableImageError, decode_upright
from fulgurite.data.images.rgb8 import needs_opencv, to_8_bits

from .resized import decode_aligned, decode_image
from .sizes import ImageSizes

AnyImage = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor

_CHANNELS = (1, 3, 4)


def to_rgb_array(
    image: AnyImage, image_sizes: ImageSizes, points: np.ndarray | None, bgr: bool = False
) -> np.ndarray:
    """Convert to uint8 ``[H, W, 3]``, aligned if there are ``points``. Raises ``UnreadableImageError``."""
    if isinstance(image, np.ndarray | torch.Tensor):
        array = _as_uint8(image, bgr)
        if points is None and array.shape == (*image_sizes.decoded, 3):
            return array
        image = Image.fromarray(array)
    if points is None:
        return decode_image(_as_file(image), image_sizes.decoded, image_sizes.fit)
    return decode_aligned(_as_file(image), points, image_sizes.decoded)


def encode_image(image: AnyImage, bgr: bool = False) -> bytes:
    """Convert to a file's bytes: the image's own, or a PPM's, which depend only on the RGB pixels."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).expanduser().read_bytes()
        except OSError as error:
            raise UnreadableImageError(f"{image}: {error.strerror}") from None
    if isinstance(image, np.ndarray | torch.Tensor):
        image = Image.fromarray(_as_uint8(image, bgr))
    is_opened_file = isinstance(image, ImageFile.ImageFile)  # which may be damaged, or of more than 8 bits
    if is_opened_file or not isinstance(image, Image.Image) or not _is_plain(image):
        image = decode_upright(_as_file(image))
    return b"P6 %d %d 255\n" % image.size + image.convert("RGB").tobytes()


def _is_plain(image: Image.Image) -> bool:
    """Whether there is nothing to turn, blend or scale."""
    return image.mode in ("RGB", "L") and image.info.keys().isdisjoint(("exif", "xmp", "transparency"))


def _as_file(image: object) -> str | IO[bytes]:
    """Convert to a path or stream. An uncompressed TIFF holds any of Pillow's modes."""
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)  # noqa: PTH111
    if isinstance(image, bytes):
        return io.BytesIO(image)
    if not isinstance(image, Image.Image):
        raise UnreadableImageError(f"it is a {type(image).__name__}, not a path, PIL image, array or tensor")
    if needs_opencv(image) and (path := getattr(image, "filename", "")):
        return str(path)  # Pillow would not load its samples whole
    try:
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data and not image.mode.startswith("I"):  # TIFF has no transparent colour
            image = image.convert("RGBA")
        image.save(file := io.BytesIO(), "TIFF", compression="raw")
    except (OSError, ValueError) as error:  # Pillow reads an opened file only now
        raise UnreadableImageError(str(error)) from error
    return file


def _as_uint8(image: np.ndarray | torch.Tensor, bgr: bool) -> np.ndarray:
    """Give uint8 RGB or RGBA, ``[H, W, C]``. Where both ends could be the channels, a tensor's come first."""
    shape, is_tensor = list(image.shape), isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    image = image[..., None] if image.ndim == 2 else image
    if len(shape) == 3 and shape[0] in _CHANNELS and (is_tensor or shape[2] not in _CHANNELS):
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or image.shape[2] not in _CHANNELS or not image.size:
        raise UnreadableImageError(f"its shape {shape} is none of [H, W], [H, W, 3] and [3, H, W]")
    if image.dtype.kind == "f" and image.min() >= -1e-3 and image.max() <= 1 + 1e-3:  # resizing overshoots
        image = (image * 255.0).round().astype(np.uint8)
    if image.dtype.kind == "u" and image.itemsize == 2:
        image = to_8_bits(image)
    if image.dtype != np.uint8:
        raise UnreadableImageError(
            f"it is {image.dtype} from {image.min()} to {image.max()}. Give uint8, or floats from 0 to 1, "
            "without normalising them. A camera's raw values may be uint16"
        )
    order = [2, 1, 0, 3] if bgr else [0, 1, 2, 3]
    return image[..., [0, 0, 0] if image.shape[2] == 1 else order[: image.shape[2]]]
