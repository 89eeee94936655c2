"""The ``mean`` and ``std`` of an augmentation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_device, check_number
from .constants import device_constants

Levels = float | Sequence[float] | Tensor | None


def gain_and_bias(
    mean: Levels, std: Levels, images: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Restate (x - mean) / std as x * gain + bias, each ``[C]``."""
    if mean is None and std is None:
        return None, None
    mean, std = 0.0 if mean is None else mean, 1.0 if std is None else std
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        gain = 1 / _as_tensor("std", std, images, dtype)
        return gain, -_as_tensor("mean", mean, images, dtype) * gain
    means, stds = _per_channel("mean", mean, images.shape[1]), _per_channel("std", std, images.shape[1])
    rows = tuple([1 / s for s in stds]), tuple([-m / s for m, s in zip(means, stds, strict=True)])
    gain, bias = device_constants(rows, dtype, images.device)
    return gain, bias


def _per_channel(name: str, value: float | Sequence[float], channels: int) -> list[float]:
    values = list(value) if isinstance(value, Sequence) else [value]
    _check_length(name, len(values), channels)
    for number in values:
        check_number(name, number, above=0 if name == "std" else -torch.inf)
    return values * (channels // len(values))


def _as_tensor(
    name: str, value: float | Sequence[float] | Tensor, images: Tensor, dtype: torch.dtype
) -> Tensor:
    channels = images.shape[1]
    if not isinstance(value, Tensor):
        return device_constants((tuple(_per_channel(name, value, channels)),), dtype, images.device)[0]
    _check_length(name, value.numel(), channels)
    check_device(name, value, "images", images)
    return value.detach().to(dtype).flatten().expand(channels)


def _check_length(name: str, count: int, channels: int) -> None:
    if count not in (1, channels):
        raise ValueError(
            f"{name} has {count} values, but the images have {channels} channels. "
            "Give one value or one a channel, and images as [N, C, H, W]."
        )
