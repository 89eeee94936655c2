"""Bring a caller's image to a device and to a size, with as little work on the host as its form allows."""

import io
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size
from fulgurite.data.images.rgb8 import needs_opencv

from ..data.images.convert import AnyImage, encode_image


def stretched(image: AnyImage, side: int, device: torch.device, bgr: bool) -> tuple[Tensor, tuple[int, int]]:
    """Give uint8 ``[3, side, side]`` as a file of the image would, and its upright height and width.

    Raises ``UnreadableImageError``.
    """
    if isinstance(image, str | os.PathLike | bytes):
        file = io.BytesIO(image) if isinstance(image, bytes) else Path(image).expanduser()
        size, decoded = upright_size(file), decode_upright(file, (side, side))
    else:
        pixels = rgb_tensor(image, device, bgr)
        size = pixels.shape[1], pixels.shape[2]
        if device.type == "cuda":
            return resize_as_pillow(pixels[None], (side, side))[0], size
        decoded = to_pillow(pixels)
    return _from_pillow(decoded.resize((side, side), Image.Resampling.BILINEAR)).to(device), size


def rgb_tensor(image: AnyImage, device: torch.device, bgr: bool) -> Tensor:
    """Give the upright image as uint8 ``[3, H, W]``. Raises ``UnreadableImageError``."""
    pixels = _plain_rgb(image, device)
    if pixels is None:
        pixels = _from_pillow(decode_upright(io.BytesIO(encode_image(image)))).to(device)
    return pixels.flip(0) if bgr and isinstance(image, np.ndarray | Tensor) else pixels


def resize_as_pillow(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize levels ``[B, 3, H, W]`` to uint8 as Pillow's bilinear filter does: by axis, rounding each."""
    levels = pixels.float()
    for step in ((pixels.shape[2], size[1]), size):
        levels = F.interpolate(levels, step, mode="bilinear", antialias=True).add_(0.5).floor_()
    return levels.byte()


def to_pillow(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy(force=True))


def _from_pillow(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _plain_rgb(image: AnyImage, device: torch.device) -> Tensor | None:
    """The usual forms, of three colours. None for the others, and for mistakes."""
    if isinstance(image, Image.Image):
        if image.mode != "RGB" or image.has_transparency_data or needs_opencv(image):
            return None
        try:
            image = _from_pillow(ImageOps.exif_transpose(image))
        except (OSError, ValueError) as error:  # Pillow reads an opened file only now
            raise UnreadableImageError(str(error)) from error
    if isinstance(image, np.ndarray) and image.shape[2:] == (3,) and image.dtype in (np.uint8, np.float32):
        image = torch.from_numpy(
            np.require(image, requirements="W") if min(image.strides) > 0 else image.copy()
        )
        image = image.permute(2, 0, 1)
    if not isinstance(image, Tensor) or image.ndim != 3 or not image.numel():
        return None
    if len(image) > 4:
        image = image.permute(2, 0, 1)
    if len(image) != 3 or not (image.dtype == torch.uint8 or image.is_floating_point()):
        return None
    image = image.detach().to(device)
    if image.dtype == torch.uint8:
        return image
    levels = (image.float() * 255).round()
    return levels.byte() if torch.equal(levels, levels.clamp(0, 255)) else None
