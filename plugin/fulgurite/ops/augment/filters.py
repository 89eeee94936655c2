"""Lowering the resolution and blurring in plain torch, as a matrix for each image and axis."""

import torch
from torch import Tensor


def _separable(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Filter ``[N, C, h, w]`` by the weights ``down``, ``[N, H, h]``, and ``across``, ``[N, W, w]``."""
    with torch.autocast(images.device.type, enabled=False):
        return down[:, None] @ images @ across[:, None].mT


def _triangle_weights(positions: Tensor, reach: Tensor, side: int) -> Tensor:
    """Give ``[N, K, side]``: the pixels within ``reach``, ``[N]``, of K ``positions``, summing to 1."""
    distance = (torch.arange(side, device=positions.device) - positions[..., None]).abs()
    weights = (1 - distance / reach[:, None, None]).clamp_min(0)
    return weights / weights.sum(2, keepdim=True)


def lower_resolution(images: Tensor, scale: Tensor) -> Tensor:
    """Shrink each image by its ``scale``, antialiased, and enlarge it again."""
    shrinking, enlarging = [], []
    for side in images.shape[2:]:
        small = (scale * side).floor().clamp(1, side)[:, None]
        step, centers = side / small, torch.arange(side, dtype=scale.dtype, device=scale.device) + 0.5
        shrinking.append(_triangle_weights((centers * step - 0.5).clamp_max(side - 1), step[:, 0], side))
        positions = (centers / step - 0.5).clamp_min(0).minimum(small - 1)
        enlarging.append(_triangle_weights(positions, torch.ones_like(scale), side))
    return _separable(_separable(images, *shrinking), *enlarging)


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur each image by its ``sigma``, out to ⌈3·sigma⌉ pixels, mirrored about its outermost ones."""
    return _separable(images, *(_gaussian_weights(sigma[:, None, None], side) for side in images.shape[2:]))


def _gaussian_weights(sigma: Tensor, side: int) -> Tensor:
    pixel, radius = torch.arange(side, device=sigma.device), (3 * sigma).ceil().clamp(0, side - 1)

    def weight_of(source: Tensor) -> Tensor:
        distance = (source - pixel[:, None]).abs()
        return (-0.5 * (distance / sigma.clamp_min(1e-6)).square()).exp() * (distance <= radius)

    mirrored = weight_of(-pixel) * (pixel > 0) + weight_of(2 * (side - 1) - pixel) * (pixel < side - 1)
    weights = weight_of(pixel) + mirrored
    return weights / weights.sum(2, keepdim=True)
