"""Augment a batch of images: the checks, the choice of path, and the order of the steps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..augment_params import JITTER, AugmentParams, PackedParams, check_params, pack
from ..backend import use_triton, working_dtype
from ..checks import FLOAT_DTYPES, check_choice, check_flag
from . import colors, filters, fused
from .canvas import PADDINGS, Size, box_mask, canvas_size
from .image_list import ImageList, memory_format, stacked_shapes, upload
from .mixing import mix_images
from .normalize import PerChannel, gain_and_bias
from .policy import apply_policy
from .warp import warp

_NEED_COLORS = (*JITTER, "grayscale", "policy")


class Output(NamedTuple):
    """The checked settings of :func:`augment`. ``to_levels`` rounds uint8 as Pillow's resize does."""

    size: tuple[int, int]
    mean: PerChannel
    std: PerChannel
    dtype: torch.dtype | None
    padding: str
    antialias: bool
    to_levels: bool = False


def augment(
    images: Tensor | Sequence[Tensor],
    params: AugmentParams,
    *,
    size: Size = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    dtype: torch.dtype | None = None,
    padding: str = "zeros",
    antialias: bool = True,
) -> Tensor:
    """Augment a batch of images with the given parameters, in as few passes over the pixels as they allow.

    The image is centred on a canvas or resized to it, coloured, read through the rotation, shift, zoom and
    displacement, flipped, adjusted by further ``params``, normalised, erased and mixed. No gradient flows.

    Args:
        images: ``[N, C, H, W]``, or a list of ``[C, H, W]`` of any sizes, which needs ``size`` and
            ``params.window``. They may have any strides. uint8 is read as value / 255.
        params: For each image, as :meth:`fulgurite.Augment.sample` draws them.
        size: Height and width of the canvas; the images' own by default.
        mean: Subtracted at the end: one number, or one per channel.
        std: Divides the result: one number, or one per channel.
        dtype: Of the result; float32 for uint8 images and otherwise theirs by default.
        padding: What lies beyond the image: ``"zeros"``, its ``"edge"`` pixels, or its mirror image
            (``"reflect"``).
        antialias: Average over all the pixels that a ``params.window`` shrinks into one.

    Returns:
        ``[N, C, *size]``, channels-last if the images are.
    """
    check_output_settings(dtype, padding, antialias)
    batch: Tensor | ImageList
    if isinstance(images, list | tuple):
        if size is None:
            raise ValueError("A list of images needs size, the height and width of the batch.")
        batch, canvas = ImageList(images), canvas_size(size, ())
        count, channels, like = len(images), len(images[0]), images[0]
    else:
        count, channels, own_size, like = stacked_shapes(images)  # type: ignore[arg-type]
        batch, canvas = like, canvas_size(size, own_size)  # type: ignore[arg-type]
    check_params(params, "images", like, count, canvas, channels)
    packed = pack(params, working_dtype(like))
    return mix_images(
        augment_each(batch, packed, Output(canvas, mean, std, dtype, padding, antialias)), packed
    )


def check_output_settings(dtype: torch.dtype | None, padding: str, antialias: bool) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be a floating-point torch.dtype such as torch.bfloat16, got {dtype!r}.")
    check_choice("padding", padding, PADDINGS)
    check_flag("antialias", antialias)


def augment_each(images: Tensor | ImageList, params: PackedParams, output: Output) -> Tensor:
    """Take all steps but mixing, which alone involves other images."""
    like, layout, span = (images, None, 0) if isinstance(images, Tensor) else (images.first, *images.layout())
    fields, (size, mean, std, dtype, padding, antialias, to_levels) = params.fields, output
    resampling = "pillow" if to_levels and like.dtype == torch.uint8 else "triangle"
    resampling = resampling if antialias and "window" in fields else "bilinear"
    if dtype is None:
        dtype = torch.float32 if like.dtype == torch.uint8 else like.dtype
    if (
        fields
        and like.shape[1] not in (1, 3)
        and (named := [name for name in _NEED_COLORS if name in fields])
    ):
        raise ValueError(f"{named[0]} takes grey or RGB images, but these have {like.shape[1]} channels.")
    if layout is not None and "window" not in fields:
        raise ValueError("A list of images needs params.window, the box of each that fills the output.")
    normalization = gain_and_bias(mean, std, like, params.table.dtype)
    if like.requires_grad:
        like = like.detach()
    if use_triton(like):
        rows = None if layout is None else upload(layout, like)
        draws = params.table, params.ranges, " ".join(fields), [*fields.values()]
        return fused.augment(
            like, size[0], size[1], dtype, *draws, rows, span, normalization, padding, resampling
        )
    if isinstance(images, Tensor):
        warped = warp(like, params.unpack(), size, padding, resampling)
    else:
        each = enumerate(image.detach()[None] for image in images.images)
        warped = torch.cat(
            [warp(x, params.rows(i, i + 1).unpack(), size, padding, resampling) for i, x in each]
        )
    return _after_warp(warped, fields, normalization).to(dtype).contiguous(memory_format=memory_format(like))


def _after_warp(images: Tensor, fields: dict[str, Tensor], normalization: Tensor | None) -> Tensor:
    """The plain path's other steps."""
    if "keep" in fields:
        images = images.where(box_mask(fields["keep"], images), 0)
    if "resolution" in fields:
        images = filters.lower_resolution(images, fields["resolution"])
    for step in fields["policy"].unbind(1) if "policy" in fields else ():
        images = apply_policy(images, *step.unbind(1))
    images = colors.jitter(images, fields)
    if "grayscale" in fields:
        images = torch.where(fields["grayscale"].view(-1, 1, 1, 1) > 0, colors.grey(images), images)
    if "blur" in fields:
        images = filters.gaussian_blur(images, fields["blur"])
    if "solarize" in fields:
        images = torch.where(images >= fields["solarize"].view(-1, 1, 1, 1), 1 - images, images)
    if normalization is not None:
        images = images * normalization[:, 0, None, None] + normalization[:, 1, None, None]
    return images.masked_fill(box_mask(fields["erase"], images), 0) if "erase" in fields else images
