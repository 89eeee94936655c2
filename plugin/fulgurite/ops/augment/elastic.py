"""Smooth random displacement fields."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import augment as kernels
from ..backend import use_triton_eagerly

_MAX_FUSED_SIDE = 128  # such a plane fits one program's shared memory
_MAX_MATRIX_SIDE = 1024  # beyond it, a convolution does less work than a mostly empty matrix


def elastic_field(
    count: int,
    size: tuple[int, int],
    amplitude: float,
    radius: float,
    device: torch.device,
    generator: torch.Generator | None,
) -> Tensor:
    """Blur normal noise of deviation ``amplitude * radius`` with a zero-padded Gaussian of ``radius``.

    Returns:
        ``[count, 2, *size]`` in pixels; float16 on a GPU, where the blur runs on the matrix units.
    """
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    noise = torch.randn((count, 2, *size), dtype=dtype, device=device, generator=generator)
    return blur(noise, radius, amplitude * radius)


def blur(planes: Tensor, radius: float, gain: float) -> Tensor:
    """Blur contiguous ``[..., H, W]`` along both axes, and multiply by ``gain``. May overwrite ``planes``."""
    *_, height, width = planes.shape
    settings = radius, math.sqrt(gain), planes.dtype, planes.device
    fits = max(height, width) <= _MAX_FUSED_SIDE and planes.dtype == torch.float16
    if fits and use_triton_eagerly(planes):
        kernels.blur.blur_in_place(planes, _blur_matrix(height, *settings), _blur_matrix(width, *settings))
        return planes
    if torch.is_autocast_enabled(planes.device.type):  # entering the block is slow on the host
        with torch.autocast(planes.device.type, enabled=False):
            return blur(planes, radius, gain)
    return _plain(planes.flatten(0, -3), settings).view(planes.shape)


def _plain(planes: Tensor, settings: tuple[float, float, torch.dtype, torch.device]) -> Tensor:
    count, height, width = planes.shape
    if max(height, width) <= _MAX_MATRIX_SIDE:
        down, across = _blur_matrix(height, *settings), _blur_matrix(width, *settings)
        return torch.bmm(down.expand(count, -1, -1), planes @ across)
    window = _gaussian_window(*settings)
    across = F.conv2d(planes[:, None], window.view(1, 1, 1, -1), padding="same")
    return F.conv2d(across, window.view(1, 1, -1, 1), padding="same")[:, 0]


def _gaussian_window(radius: float, gain: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    reach = math.ceil(3 * radius)
    weights = torch.exp(
        -0.5 * (torch.arange(-reach, reach + 1, dtype=torch.float32, device=device) / radius).square()
    )
    return (weights * (gain / weights.sum())).to(dtype)


@functools.lru_cache(maxsize=16)
def _blur_matrix(side: int, radius: float, gain: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Give the symmetric ``[side, side]`` matrix that convolves with the window."""
    window = _gaussian_window(radius, gain, dtype, device)
    index = torch.arange(side, device=device)
    tap = index[:, None] - index + len(window) // 2
    return window[tap.clamp(0, len(window) - 1)].where((tap >= 0) & (tap < len(window)), 0)
