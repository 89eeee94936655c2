"""The operations of TrivialAugment and RandAugment in plain torch, one for each image, on 8-bit levels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .colors import blend, change_some, grey

OPS = (  # by number, as in torchvision
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"),
    *("Brightness", "Color", "Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
MAGNITUDE_BINS = 31


def apply_policy(images: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    """Round ``[N, C, H, W]`` images to levels, and apply to each its ``op`` and ``magnitude``, ``[N]``."""
    images = (images.clamp(0, 1) * 255 + 0.5).floor().nan_to_num() / 255
    for change, first, last in (
        (_looked_up, "Posterize", "Equalize"),
        (_blended, "Brightness", "Sharpness"),
        (_moved, "ShearX", "Rotate"),
    ):
        chosen = (op >= OPS.index(first)) & (op <= OPS.index(last))
        images = change_some(images, chosen, change, op.view(-1, 1, 1, 1), magnitude.view(-1, 1, 1, 1))
    return images


def _blended(images: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    mean = grey(images).mean((2, 3), keepdim=True)
    plain = torch.where(op == OPS.index("Color"), grey(images), mean * (op == OPS.index("Contrast")))
    return blend(images, torch.where(op == OPS.index("Sharpness"), _smoothed(images), plain), 1 + magnitude)


def _moved(images: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    """Shear about the top left corner, shift by whole pixels, or turn anticlockwise. Black moves in."""
    shear_x, shear_y, shift_x, shift_y, degrees = (magnitude * (op == number) for number in range(1, 6))
    height, width = images.shape[2:]
    x, y = (torch.arange(side, dtype=images.dtype, device=images.device) + 0.5 for side in (width, height))
    y, angle = y[:, None], degrees.deg2rad()
    x, y = x + shear_x * y - shift_x.trunc() - width / 2, y + shear_y * x - shift_y.trunc() - height / 2
    x, y = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
    return F.grid_sample(
        images, torch.stack([x * (2 / width), y * (2 / height)], 4)[:, 0], align_corners=False
    )


def _smoothed(images: Tensor) -> Tensor:
    """A pixel counts five times and its eight neighbours once. The outermost pixels stay."""
    height, width = images.shape[2:]
    rows, columns = (torch.arange(side, device=images.device) for side in (height, width))
    is_inner = ((rows > 0) & (rows < height - 1))[:, None] & (columns > 0) & (columns < width - 1)
    return torch.where(is_inner, (9 * F.avg_pool2d(F.pad(images, [1] * 4), 3, 1) + 4 * images) / 13, images)


def _looked_up(images: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    """Apply the ops that look at nothing of a pixel but its level, as tables ``[N, C, 256]``."""
    pixels, magnitude = (images * 255 + 0.5).flatten(2).long(), magnitude[..., 0]
    chosen = {name: op[..., 0] == OPS.index(name) for name in OPS[-4:]}
    level = torch.arange(256, dtype=magnitude.dtype, device=pixels.device)
    counts = pixels.new_zeros(*pixels.shape[:2], 256).scatter_add(
        2, pixels, pixels.new_ones(()).expand_as(pixels)
    )
    low, high = pixels.amin(2, keepdim=True), pixels.amax(2, keepdim=True)
    step = (pixels.shape[2] - counts.gather(2, high)) // 255
    equalized = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    stretched = (level - low) * 255 / (high - low).clamp_min(1)
    band = (8 - magnitude.round().clamp(0, 8)).exp2().round()

    table = torch.where(chosen["Equalize"] & (step > 0), equalized.to(level.dtype), level)
    table = torch.where(chosen["AutoContrast"] & (high > low), stretched, table)
    table = torch.where(chosen["Posterize"], level - level % band, table)
    table = torch.where(chosen["Solarize"] & (level + 1e-3 >= 255 * magnitude), 255 - level, table)
    return table.gather(2, pixels).view(images.shape) / 255
