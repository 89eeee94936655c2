"""Pad or crop, colour, warp, flip and normalise a batch of images."""

import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .augment_params import AugmentParams, check_params, pack, unpack
from .backend import launcher, use_triton, working_dtype
from .checks import FLOAT_DTYPES, check_device, check_number, check_tensor
from .constants import device_constants

Size = int | Sequence[int] | None
Levels = float | Sequence[float] | Tensor | None


def augment(
    images: Tensor,
    params: AugmentParams,
    *,
    size: Size = None,
    mean: Levels = None,
    std: Levels = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Apply one draw to each image, in one pass over the pixels. No gradient flows.

    The image is centred on a zero canvas, coloured, read bilinearly through the rotation, shift,
    zoom and displacement, mirrored, and normalised.

    Args:
        images: ``[N, C, H, W]`` with any strides. uint8 is read as value / 255.
        params: The draws.
        size: Height and width of the canvas; the images' own by default.
        mean: Subtracted at the end: one number, or one a channel.
        std: Divides the result: one number, or one a channel.
        dtype: Of the result; float32 for uint8 images and otherwise theirs by default.

    Returns:
        ``[N, C, *size]``, channels-last if the images are.
    """
    check_images(images)
    canvas = canvas_size(size, images.shape[2:])
    check_params(params, "images", images, images.shape[0], canvas, images.shape[1])
    table = pack(params, working_dtype(images))
    return augment_packed(images, table, params.displacement, canvas, mean, std, dtype)


def augment_packed(
    images: Tensor,
    table: Tensor,
    displacement: Tensor | None,
    size: tuple[int, int],
    mean: Levels,
    std: Levels,
    dtype: torch.dtype | None,
) -> Tensor:
    """Do as :func:`augment` does, for checked images and draws that are already packed."""
    check_dtype(dtype)
    if dtype is None:
        dtype = torch.float32 if images.dtype == torch.uint8 else images.dtype
    gain, bias = _normalisation(mean, std, images, table.dtype)
    if images.requires_grad:
        images = images.detach()
    if displacement is not None:
        displacement = displacement.detach().contiguous()
    path = _fused if use_triton(images) else _plain
    return path(images, table, displacement, gain, bias, size[0], size[1], dtype)


def check_images(images: Tensor) -> None:
    check_tensor("images", images)
    if images.dim() != 4 or 0 in images.shape[1:]:
        raise ValueError(
            f"images must have shape [N, C, H, W] with at least one pixel, got {list(images.shape)}. "
            "Add a missing axis with images[None] or images[:, None]."
        )
    if images.dtype != torch.uint8 and images.dtype not in FLOAT_DTYPES:
        raise TypeError(f"images must be uint8 or floating point, got {images.dtype}. Convert with .to().")


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be a floating-point torch.dtype such as torch.bfloat16, got {dtype!r}.")


def canvas_size(size: Size, image_size: Sequence[int]) -> tuple[int, int]:
    """Turn a ``size`` argument into a height and a width."""
    if size is None:
        return image_size[0], image_size[1]
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2 or not all(hasattr(type(side), "__index__") and side > 0 for side in sides):
        raise ValueError(f"size must be a positive integer or a (height, width) pair of them, got {size!r}.")
    return operator.index(sides[0]), operator.index(sides[1])


def centre_on_canvas(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Pad with zeros or crop the last two axes; an odd difference goes as floor((canvas - image) / 2)."""
    extra_rows, extra_columns = size[0] - images.shape[-2], size[1] - images.shape[-1]
    top, left = extra_rows // 2, extra_columns // 2
    return F.pad(images, (left, extra_columns - left, top, extra_rows - top))


def read_positions(params: AugmentParams, size: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Find where on the canvas each output pixel reads.

    Returns:
        Column, row and whether they lie on the canvas, each ``[N, H, W]``. The positions are clamped.
    """
    height, width = size
    angle = params.angle.to(dtype)[:, None, None]
    shift_x, shift_y = params.translate.to(dtype)[:, :, None, None].unbind(1)
    zoom_x, zoom_y = params.scale.to(dtype)[:, :, None, None].unbind(1)
    p = (torch.arange(width, dtype=dtype, device=angle.device) - width / 2 - shift_x) / zoom_x
    q = (torch.arange(height, dtype=dtype, device=angle.device)[:, None] - height / 2 - shift_y) / zoom_y
    u = p * angle.cos() + q * angle.sin() + width / 2
    v = q * angle.cos() - p * angle.sin() + height / 2
    if params.displacement is not None:
        u, v = u + params.displacement[:, 0].to(dtype), v + params.displacement[:, 1].to(dtype)
    flip = params.flip[:, None, None] > 0
    u, v = torch.where(flip, u.flip(2), u), torch.where(flip, v.flip(2), v)
    inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    return u.where(inside, 0).clamp_max(width - 1), v.where(inside, 0).clamp_max(height - 1), inside


def pick_pixels(canvas: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Read ``[N, C, H, W]`` at whole positions ``[N, h, w]``, giving ``[N, C, h, w]``."""
    index = (rows * canvas.shape[3] + columns).flatten(1)[:, None].expand(-1, canvas.shape[1], -1)
    return canvas.flatten(2).gather(2, index).unflatten(2, rows.shape[1:])


def _per_channel(name: str, value: float | Sequence[float], channels: int) -> list[float]:
    values = list(value) if isinstance(value, Sequence) else [value]
    _check_level_count(name, len(values), channels)
    for number in values:
        check_number(name, number)
        if name == "std" and number <= 0:
            raise ValueError(f"std must be above 0, got {value}.")
    return values * (channels // len(values))


def _check_level_count(name: str, count: int, channels: int) -> None:
    if count not in (1, channels):
        raise ValueError(
            f"{name} has {count} values, but the images have {channels} channels. "
            "Give one value or one a channel, and images as [N, C, H, W]."
        )


def _level_tensor(
    name: str, value: float | Sequence[float] | Tensor, images: Tensor, dtype: torch.dtype
) -> Tensor:
    channels = images.shape[1]
    if not isinstance(value, Tensor):
        return device_constants((tuple(_per_channel(name, value, channels)),), dtype, images.device)[0]
    _check_level_count(name, value.numel(), channels)
    check_device(name, value, "images", images)
    return value.detach().to(dtype).flatten().expand(channels)


def _normalisation(
    mean: Levels, std: Levels, images: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Restate (x - mean) / std as x * gain + bias, each ``[C]``."""
    if mean is None and std is None:
        return None, None
    mean, std = 0.0 if mean is None else mean, 1.0 if std is None else std
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        gain = 1 / _level_tensor("std", std, images, dtype)
        return gain, -_level_tensor("mean", mean, images, dtype) * gain
    means, stds = _per_channel("mean", mean, images.shape[1]), _per_channel("std", std, images.shape[1])
    rows = tuple(1 / s for s in stds), tuple(-m / s for m, s in zip(means, stds, strict=True))
    gain, bias = device_constants(rows, dtype, images.device)
    return gain, bias


def _memory_format(images: Tensor) -> torch.memory_format:
    channels_last = images.shape[1] > 1 and images.stride(1) == 1 and not images.is_contiguous()
    return torch.channels_last if channels_last else torch.contiguous_format


def _plain(
    images: Tensor,
    table: Tensor,
    displacement: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    height: int,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    params = unpack(table, displacement)
    canvas = centre_on_canvas(images, (height, width)).to(table.dtype).contiguous()
    if images.dtype == torch.uint8:
        canvas = canvas / 255
    u, v, inside = read_positions(params, (height, width), table.dtype)
    left, top = u.long(), v.long()
    right, bottom = (left + 1).clamp_max(width - 1), (top + 1).clamp_max(height - 1)
    across, down = (u - left)[:, None], (v - top)[:, None]
    upper = pick_pixels(canvas, top, left).lerp(pick_pixels(canvas, top, right), across)
    lower = pick_pixels(canvas, bottom, left).lerp(pick_pixels(canvas, bottom, right), across)

    offset, contrast, row_ramp, column_ramp = params.color[..., None, None].unbind(2)
    value = upper.lerp(lower, down) * (1 + contrast) + offset
    value = value + row_ramp * (v[:, None] - height / 2) + column_ramp * (u[:, None] - width / 2)
    value = value.where(inside[:, None], 0)
    if gain is not None and bias is not None:
        value = value * gain[:, None, None] + bias[:, None, None]
    return value.to(dtype).contiguous(memory_format=_memory_format(images))


def _blank_output(
    images: Tensor,
    table: Tensor,
    displacement: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    height: int,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    shape = images.shape[0], images.shape[1], height, width
    return torch.empty(shape, dtype=dtype, device=images.device, memory_format=_memory_format(images))


@launcher("augment", _blank_output)
def _fused(
    images: Tensor,
    table: Tensor,
    displacement: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    height: int,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    from ..kernels import augment as kernel

    output = _blank_output(images, table, displacement, gain, bias, height, width, dtype)
    kernel.augment(images, output, table, displacement, gain, bias)
    return output
