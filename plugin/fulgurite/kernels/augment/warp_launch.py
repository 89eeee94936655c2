"""Divide a batch among the programs of the warp, and launch them."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..launch import RepeatedLaunch, launch
from ..tiling import ceil_div, multiprocessors
from . import staging
from .colors import COLOR_FIELDS, needs_sums
from .warp import _augment

TILE_ROWS, TILE_COLUMNS, MAX_TILES, WARPS = 16, 16, 32, 4
MAX_STAGED_BANDS = 8  # a program that copies a whole image takes several bands of tiles from it
PROGRAMS_A_MULTIPROCESSOR = 3  # but leaves at least so many
MAX_FILTERED_TILES = 8  # a large photo is many taps, which would leave a few programs running alone
FILTERED_WARPS = 8  # a pixel a thread, since the loops over the taps take many registers
# For each thread. Left to itself, ptxas saves some by making the reads wait for each other.
REGISTERS, STAGED_REGISTERS, FILTERED_REGISTERS = 72, 96, 64
NO_STATE = 0, 0  # the seed and offset of a launch that is given its table


def warp(
    images: Tensor,
    output: Tensor,
    geometry: tuple[Tensor | None, ...],
    settings: tuple[Tensor | None, ...],
    steps: int,
    span: int,
    padding: str,
    resampling: str,
) -> Tensor | None:
    """Fill ``output``. ``settings``, ``steps`` and the result are as those of :func:`.adjust.adjust`.

    ``images`` is ``[N, C, h, w]`` with any strides, or the first of a list whose offsets reach ``span``.
    ``geometry`` is the table, ranges, layout, displacement, window, homography and kept box, or None.
    """
    has_window, is_list = geometry[4] is not None, geometry[2] is not None
    source = ((1, 1), (0, 0, 0, 0)) if is_list else (images.shape[2:], images.stride())
    variant = (
        padding,
        images.get_device(),
        not is_list and _can_stage(images),
        has_window,
        resampling,
        steps,
        span >= 2**31,
    )
    programs, scalars, options = _plan(*source, output.shape, not output.is_contiguous(), *variant)
    count = output.shape[0]
    sums = geometry[0].new_empty((count, programs // count)) if needs_sums(steps) else None  # type: ignore[union-attr]
    launch(_augment, programs, (images, output, *geometry, *settings, sums), scalars, NO_STATE, **options)
    return sums


class AffineWarp:
    """The warp with no draws but its table, for batches that are laid out and aligned as these two."""

    def __init__(
        self, images: Tensor, output: Tensor, ranges: Tensor, normalization: Tensor | None, padding: str
    ) -> None:
        layout = images.shape[2:], images.stride(), output.shape, not output.is_contiguous()
        programs, scalars, options = _plan(*layout, padding, images.get_device(), _can_stage(images))
        self._launch = RepeatedLaunch(_augment, programs, scalars, **options)
        self._constants = ranges, *[None] * 5, normalization, *[None] * (len(COLOR_FIELDS) + 2)

    def run(
        self, images: Tensor, output: Tensor, noise: Tensor | None, state: tuple[int, int] = NO_STATE
    ) -> None:
        """Take the ``noise`` in every call, or else draw it from a generator's ``state`` in every call."""
        self._launch((images, output, noise, *self._constants), state)


def _can_stage(images: Tensor) -> bool:
    """Whether each image is one small, aligned run of bytes on a GPU."""
    _, channels, height, width = images.shape
    size = channels * height * width
    return (
        size <= staging.MAX_BYTES
        and images.dtype == torch.uint8
        and images.is_cuda
        and not (size | images.data_ptr()) % staging.ALIGNMENT
        and (images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last))
    )


@functools.lru_cache(maxsize=256)
def _plan(
    image_size: tuple[int, ...],
    strides: tuple[int, ...],
    output_shape: tuple[int, ...],
    channels_last: bool,
    padding: str,
    device: int,
    can_stage: bool,
    has_window: bool = False,
    resampling: str = "bilinear",
    steps: int = 0,
    wide: bool = False,
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    """Give the number of programs, the kernel's arguments from ``channels`` on, and the launch's options."""
    count, channels, height, width = output_shape
    (image_height, image_width), (row_stride, column_stride) = image_size, strides[2:]
    on_canvas, antialias = padding == "zeros" and not has_window, resampling != "bilinear"
    span = max(height, image_height) * row_stride + max(width, image_width) * column_stride
    wide = wide or max(span, channels * height * width) >= 2**31
    # Masked reads also serve a side of 1, whose second tap may lie beyond the image.
    padded = 1 in (image_height, image_width, height, width) or (
        on_canvas and (height > image_height or width > image_width)
    )
    staged = can_stage and not (padded or wide or antialias or steps)

    tiles, bands = ceil_div(width, TILE_COLUMNS), ceil_div(height, TILE_ROWS)
    across, down = ceil_div(tiles, MAX_FILTERED_TILES if antialias else MAX_TILES), bands
    if staged:
        spare = count * bands * across // (PROGRAMS_A_MULTIPROCESSOR * multiprocessors(device))
        down = ceil_div(bands, min(max(spare, 1), MAX_STAGED_BANDS))
    sizes = channels, image_height, image_width, height, width, ceil_div(tiles, across), ceil_div(bands, down)

    variant = channels if channels <= 4 else 1, channels_last, padding, padded, resampling, steps, wide
    prefetch = on_canvas and device >= 0 and not (padded or staged)
    room = staging.declaration(channels * image_height * image_width) if staged else None
    tile = TILE_ROWS, TILE_COLUMNS, prefetch, room
    options = {"num_warps": WARPS, "maxnreg": STAGED_REGISTERS if staged else None if steps else REGISTERS}
    if antialias:
        options = {"num_warps": FILTERED_WARPS, "maxnreg": FILTERED_REGISTERS}
    return count * down * across, (*sizes, *strides, *variant, *tile), options
