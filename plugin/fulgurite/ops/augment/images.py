"""Pad, crop or resize, colour, warp, flip, normalise and erase a batch of images."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ...kernels import augment as kernels
from ..augment_params import AugmentParams, PackedParams, check_params, pack
from ..backend import launcher, use_triton, working_dtype
from ..checks import FLOAT_DTYPES, check_choice, check_tensor
from .canvas import PADDINGS, Size, canvas_size, sampling_grid
from .normalize import PerChannel, gain_and_bias


def augment(
    images: Tensor,
    params: AugmentParams,
    *,
    size: Size = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    dtype: torch.dtype | None = None,
    padding: str = "zeros",
) -> Tensor:
    """Augment a batch of images with the given parameters, in one pass over the pixels.

    The image is centred on a canvas, coloured, read bilinearly through the rotation, shift, zoom and
    displacement, flipped, normalised and erased. No gradient flows.

    Args:
        images: ``[N, C, H, W]`` with any strides. uint8 is read as value / 255.
        params: For each image, as :meth:`fulgurite.Augment.sample` draws them.
        size: Height and width of the canvas; the images' own by default.
        mean: Subtracted at the end: one number, or one per channel.
        std: Divides the result: one number, or one per channel.
        dtype: Of the result; float32 for uint8 images and otherwise theirs by default.
        padding: What lies beyond the image: ``"zeros"``, its ``"edge"`` pixels, or its mirror image
            (``"reflect"``).

    Returns:
        ``[N, C, *size]``, channels-last if the images are.
    """
    check_images(images)
    check_output_settings(dtype, padding)
    canvas = canvas_size(size, images.shape[2:])
    check_params(params, "images", images, images.shape[0], canvas, images.shape[1])
    return augment_packed(images, pack(params, working_dtype(images)), canvas, mean, std, dtype, padding)


def augment_packed(
    images: Tensor,
    params: PackedParams,
    size: tuple[int, int],
    mean: PerChannel,
    std: PerChannel,
    dtype: torch.dtype | None,
    padding: str,
) -> Tensor:
    """Do as :func:`augment` does, for checked images and draws that are already packed."""
    if dtype is None:
        dtype = torch.float32 if images.dtype == torch.uint8 else images.dtype
    normalization = gain_and_bias(mean, std, images, params.table.dtype)
    if images.requires_grad:
        images = images.detach()
    if use_triton(images):
        return _fused(images, size[0], size[1], dtype, *params, normalization, padding)
    output = _plain(images, params, size, normalization, padding)
    return output.to(dtype).contiguous(memory_format=_memory_format(images))


def check_images(images: Tensor) -> None:
    check_tensor("images", images)
    shape = tuple(images.shape)
    if len(shape) != 4 or 0 in shape[1:]:
        raise ValueError(
            f"images must have shape [N, C, H, W] with at least one pixel, got {list(shape)}. "
            "Add a missing axis with images[None], or merge extra ones with flatten."
        )
    if images.dtype != torch.uint8 and images.dtype not in FLOAT_DTYPES:
        raise TypeError(f"images must be uint8 or floating point, got {images.dtype}. Convert with .to().")
    if not torch.compiler.is_compiling() and shape[3] <= 4 and shape[1] > 16:
        warnings.warn(
            f"images of shape {list(shape)} are read as [N, C, H, W]. If the channels come last, "
            "pass images.permute(0, 3, 1, 2).",
            stacklevel=3,
        )


def check_output_settings(dtype: torch.dtype | None, padding: str) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be a floating-point torch.dtype such as torch.bfloat16, got {dtype!r}.")
    check_choice("padding", padding, PADDINGS)


def _memory_format(images: Tensor) -> torch.memory_format:
    channels_last = not images.is_contiguous() and images.stride(1) == 1 and images.shape[1] > 1
    return torch.channels_last if channels_last else torch.contiguous_format


def _plain(
    images: Tensor,
    packed: PackedParams,
    size: tuple[int, int],
    normalization: Tensor | None,
    padding: str,
) -> Tensor:
    params, dtype, (height, width) = packed.unpack(), packed.table.dtype, size
    grid = sampling_grid(images, params, size, padding, dtype)
    left, top = grid.x.long(), grid.y.long()
    right = (left + 1).clamp_max(grid.source.shape[3] - 1)
    bottom = (top + 1).clamp_max(grid.source.shape[2] - 1)
    across, down = (grid.x - left)[:, None], (grid.y - top)[:, None]
    upper = grid.gather(top, left).to(dtype).lerp(grid.gather(top, right).to(dtype), across)
    lower = grid.gather(bottom, left).to(dtype).lerp(grid.gather(bottom, right).to(dtype), across)
    value = upper.lerp(lower, down) / (255 if images.dtype == torch.uint8 else 1)

    offset, contrast, row_ramp, column_ramp = params.color[..., None, None].unbind(2)
    ramps = row_ramp * (grid.v[:, None] - height / 2) + column_ramp * (grid.u[:, None] - width / 2)
    value = (value * (1 + contrast) + offset + ramps).where(grid.inside[:, None], 0)
    if normalization is not None:
        value = value * normalization[:, 0, None, None] + normalization[:, 1, None, None]
    if params.erase is not None:
        x1, y1, x2, y2 = params.erase.to(dtype)[..., None, None, None].unbind(1)
        x, y = (torch.arange(side, dtype=dtype, device=images.device) + 0.5 for side in (width, height))
        value = value.masked_fill((x >= x1) & (x < x2) & (y[:, None] >= y1) & (y[:, None] < y2), 0)
    return value


def _empty_output(images: Tensor, height: int, width: int, dtype: torch.dtype, *_: Any) -> Tensor:
    shape = images.shape[0], images.shape[1], height, width
    return torch.empty(shape, dtype=dtype, device=images.device, memory_format=_memory_format(images))


@launcher("augment", _empty_output)
def _fused(
    images: Tensor,
    height: int,
    width: int,
    dtype: torch.dtype,
    table: Tensor,
    displacement: Tensor | None,
    window: Tensor | None,
    erase: Tensor | None,
    ranges: Tensor | None,
    normalization: Tensor | None,
    padding: str,
) -> Tensor:
    output = _empty_output(images, height, width, dtype)
    kernels.warp.augment(images, output, (table, displacement, window, erase, ranges, normalization), padding)
    return output
