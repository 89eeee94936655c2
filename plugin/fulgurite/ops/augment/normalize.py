"""Normalisation of the augmented images by ``mean`` and ``std``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import check_device, check_number
from .constants import device_constant

PerChannel = float | Sequence[float] | Tensor | None
_Numbers = tuple[float, ...]


def gain_and_bias(mean: PerChannel, std: PerChannel, images: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Restate (x - mean) / std as x * gain + bias: ``[C, 2]``, or None if there is nothing to do."""
    if mean is None and std is None:
        return None
    channels = images.shape[1]
    means, stds = _numbers(mean, 0.0), _numbers(std, 1.0)
    normalization = device_constant(_rows, dtype, images, means, stds, channels)
    if isinstance(mean, Tensor):
        gain = normalization[:, 0]
        normalization = torch.stack([gain, -gain * _per_channel("mean", mean, images, dtype)], 1)
    if isinstance(std, Tensor):
        normalization = normalization / _per_channel("std", std, images, dtype)[:, None]
    return normalization


def _numbers(value: PerChannel, neutral: float) -> _Numbers:
    if type(value) is tuple:
        return value
    if value is None or isinstance(value, Tensor):
        return (neutral,)
    return tuple(value) if hasattr(value, "__len__") else (value,)  # type: ignore[arg-type]


def _rows(means: _Numbers, stds: _Numbers, channels: int) -> list[tuple[float, float]]:
    for name, values, above in (("mean", means, -torch.inf), ("std", stds, 0)):
        _check_length(name, len(values), channels)
        for value in values:
            check_number(name, value, above=above)
    pairs = [(means[channel % len(means)], stds[channel % len(stds)]) for channel in range(channels)]
    return [(1 / std, -mean / std) for mean, std in pairs]


def _per_channel(name: str, value: Tensor, images: Tensor, dtype: torch.dtype) -> Tensor:
    _check_length(name, value.numel(), images.shape[1])
    check_device(name, value, "images", images)
    return value.detach().to(dtype).flatten()


def _check_length(name: str, count: int, channels: int) -> None:
    if count not in (1, channels):
        raise ValueError(
            f"{name} has {count} values, but the images have {channels} channels. "
            "Give one value or one a channel, and images as [N, C, H, W]."
        )
