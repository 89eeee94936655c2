"""A 3×3 convolution from RGB to 64 channels, a norm, a PReLU and a second norm, with nothing stored between.

These maps are a face network's largest, and a pixel of them takes only 27 inputs. So each pass computes them
again from the images, and only the last map and its gradient move through memory: about 5 times its bytes in
all, against 17. Three passes go forward, as each norm needs its sums first, and three go back.

A program owns every n-th tile of pixels, laid out as ``[channels, pixels]``: a thread then holds the
coefficients of two channels and not sixteen. The images are padded to 4 channels and the window to 4×4, so a
patch is four aligned runs of 16 numbers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div, multiprocessors, round_up
from .batch_norm_tiles import CHANNELS, MEAN, MOST_LANES, SCALE, SHIFT

LINES, WARPS, STAGES, RESIDENT = 4, 4, 3, 6  # a tile's lines, and the programs a multiprocessor
WINDOW = 4  # its side, and the channels of a pixel
_COLUMNS, _TAPS = tl.constexpr(16), tl.constexpr(WINDOW**3)


@triton.jit
def _column(table, row):
    return tl.load(table + row * CHANNELS + tl.arange(0, CHANNELS)).to(tl.float32)[:, None]


@triton.jit
def _weights(matrix, images):
    places = tl.arange(0, CHANNELS)[:, None] * _TAPS + tl.arange(0, _TAPS)[None, :]
    return tl.load(matrix + places).to(images.dtype.element_ty)


@triton.jit
def _tile(turn, height, width, LINES: tl.constexpr):
    """Give a tile's image, and the line and column of each of its pixels."""
    across, down = tl.cdiv(width, _COLUMNS), tl.cdiv(height, LINES)
    cell, band = tl.arange(0, LINES * _COLUMNS)[None, :], turn // across
    line, column = band % down * LINES + cell // _COLUMNS, turn % across * _COLUMNS + cell % _COLUMNS
    return (band // down).to(tl.int64), line, column


@triton.jit
def _is_inside(y, x, height, width, RAGGED: tl.constexpr):
    return (y < height) & (x < width) if RAGGED else tl.full(y.shape, True, tl.int1)


@triton.jit
def _patches(images, image, y, x, padded_height, padded_width):
    tap = tl.arange(0, _TAPS)[:, None]
    first = images + image * padded_height * padded_width * 4
    return tl.load(first + (((y + tap // 16) * padded_width + x) * 4 + tap % 16))


@triton.jit
def _pixels(source, image, y, x, height, width):
    first = source + image * height * width * CHANNELS
    return first + ((y * width + x) * CHANNELS + tl.arange(0, CHANNELS)[:, None])


@triton.jit
def _corners(source, image, y, x, height, width):
    """Give each pixel's place in ``map[:, :, ::2, ::2]``, and whether it has one."""
    places = _pixels(source, image, y // 2, x // 2, (height + 1) // 2, (width + 1) // 2)
    return places, (y | x) & 1 == 0


@triton.jit
def _activate(convolved, scale, shift, slope):
    normal = convolved * scale + shift
    return tl.where(normal > 0, normal, slope * normal), normal


@triton.jit
def _leave(sums, which, total):
    place = (which * tl.num_programs(0) + tl.program_id(0)) * CHANNELS
    tl.store(sums + place + tl.arange(0, CHANNELS), total)


@triton.jit(do_not_specialize=["tiles", "height", "width", "padded_height", "padded_width"])
def _forward(
    images,
    matrix,
    norm,
    slopes,
    next_norm,
    output,
    corners,
    sums,
    tiles,
    height,
    width,
    padded_height,
    padded_width,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Sum the moments for the first norm that has no table yet; with both tables, write the output."""
    weights = _weights(matrix, images)
    if norm is not None:
        scale, shift, slope = _column(norm, SCALE), _column(norm, SHIFT), _column(slopes, 0)
    if next_norm is not None:
        next_scale, next_shift = _column(next_norm, SCALE), _column(next_norm, SHIFT)
    else:
        # The moments are taken about the first pixel, as in batch_norm: every column of the sample is that.
        _, y, x = _tile(tiles * 0, height, width, LINES)
        sample = tl.dot(weights, _patches(images, 0, y * 0, x * 0, padded_height, padded_width))
        if norm is not None:
            sample = _activate(sample, scale, shift, slope)[0]
        pivot = tl.max(sample, 1)
        first, second = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)

    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        image, y, x = _tile(turn, height, width, LINES)
        live = _is_inside(y, x, height, width, RAGGED)
        value = tl.dot(weights, _patches(images, image, y, x, padded_height, padded_width))
        if norm is not None:
            value = _activate(value, scale, shift, slope)[0]
        if next_norm is None:
            offset = tl.where(live, value - pivot[:, None], 0.0)
            first += tl.sum(offset, 1)
            second += tl.sum(offset * offset, 1)
        else:
            tl.store(_pixels(output, image, y, x, height, width), value * next_scale + next_shift, live)
            places, is_corner = _corners(corners, image, y, x, height, width)
            tl.store(places, value, live & is_corner)

    if next_norm is None:
        _leave(sums, 0, first)
        _leave(sums, 1, second)
        if tl.program_id(0) == 0:
            _leave(sums, 2, pivot)


@triton.jit(do_not_specialize=["tiles", "height", "width", "padded_height", "padded_width"])
def _backward(
    images,
    matrix,
    norm,
    slopes,
    next_norm,
    gradient,
    for_corners,
    next_corrections,
    corrections,
    sums,
    tiles,
    height,
    width,
    padded_height,
    padded_width,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Sum for the last norm that has no corrections yet; with both, sum the gradient for the matrix."""
    weights = _weights(matrix, images)
    scale, shift, slope = _column(norm, SCALE), _column(norm, SHIFT), _column(slopes, 0)
    if next_corrections is None:
        mean = _column(next_norm, MEAN)
    else:
        mean, next_scale = _column(norm, MEAN), _column(next_norm, SCALE)
        next_tilt, next_level = _column(next_corrections, 0), _column(next_corrections, 1)
    if corrections is None:
        for_weight = tl.zeros((CHANNELS,), tl.float32)
        for_bias, for_slope = for_weight, for_weight
    else:
        tilt, level = _column(corrections, 0), _column(corrections, 1)
        for_matrix = tl.zeros((CHANNELS, _TAPS), tl.float32)

    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        image, y, x = _tile(turn, height, width, LINES)
        live = _is_inside(y, x, height, width, RAGGED)
        patches = _patches(images, image, y, x, padded_height, padded_width)
        convolved = tl.dot(weights, patches)
        activated, normal = _activate(convolved, scale, shift, slope)
        flowing = tl.load(_pixels(gradient, image, y, x, height, width), live, 0).to(tl.float32)
        if next_corrections is None:
            for_weight += tl.sum(flowing * (activated - mean), 1)
            for_bias += tl.sum(flowing, 1)
        else:
            places, is_corner = _corners(for_corners, image, y, x, height, width)
            flowing = flowing * next_scale + tl.load(places, live & is_corner, 0).to(tl.float32)
            flowing += tl.where(live, activated * next_tilt + next_level, 0.0)
            through = tl.where(normal > 0, flowing, slope * flowing)
            if corrections is None:
                for_weight += tl.sum(through * (convolved - mean), 1)
                for_bias += tl.sum(through, 1)
                for_slope += tl.sum(tl.minimum(normal, 0.0) * flowing, 1)
            else:
                through = tl.where(live, through * scale + (convolved * tilt + level), 0.0)
                for_matrix = tl.dot(through.to(patches.dtype), patches.T, for_matrix)

    if corrections is None:
        _leave(sums, 0, for_weight)
        _leave(sums, 1, for_bias)
        if next_corrections is not None:
            _leave(sums, 2, for_slope)
    else:
        rows = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
        tl.store(sums + rows * _TAPS + tl.arange(0, _TAPS)[None, :], for_matrix)


class Passes:
    """The passes over one batch.

    Args:
        padded: From :func:`pad`.
        matrix: The convolution's weights for the padded window, ``[64, 64]``.
        size: The images' own height and width.
    """

    def __init__(self, padded: Tensor, matrix: Tensor, size: tuple[int, int]) -> None:
        tiles = len(padded) * ceil_div(size[0], LINES) * ceil_div(size[1], _COLUMNS.value)
        self._lanes = min(tiles, multiprocessors(padded.get_device()) * RESIDENT, MOST_LANES.value)
        ragged = bool(size[0] % LINES or size[1] % _COLUMNS.value)
        self._inputs, self._scalars = (
            (padded, matrix),
            (tiles, *size, *padded.shape[1:3], LINES, STAGES, ragged),
        )

    def moments(self, norm: Tensor | None = None, slopes: Tensor | None = None) -> Tensor:
        """Give the partial moments of the convolution or, with its norm's table, of the activation."""
        sums = self._room(2 * self._lanes + 1, CHANNELS.value)
        self._go_forward(norm, slopes, None, None, None, sums)
        return sums

    def write(self, tables: tuple[Tensor, ...], output: Tensor, corners: Tensor) -> None:
        """Write the result, and every second row and column of the activation.

        ``tables`` are the first norm's, the slopes, and the second norm's.
        """
        self._go_forward(*tables, output, corners, None)

    def sum_up(
        self, tables: tuple[Tensor, ...], gradients: tuple[Tensor, ...], *corrections: Tensor
    ) -> Tensor:
        """Give partial sums for the second norm, the first or the matrix, as ``corrections`` grow."""
        known, lanes, channels = len(corrections), self._lanes, CHANNELS.value
        sums = (
            self._room(lanes, channels, _TAPS.value) if known == 2 else self._room(2 + known, lanes, channels)
        )
        tensors = *self._inputs, *tables, *gradients, *corrections, *[None] * (2 - known), sums
        launch(_backward, lanes, tensors, self._scalars, num_warps=WARPS)
        return sums

    def _go_forward(self, *tensors: Tensor | None) -> None:
        launch(_forward, self._lanes, (*self._inputs, *tensors), self._scalars, num_warps=WARPS)

    def _room(self, *shape: int) -> Tensor:
        return self._inputs[0].new_empty(shape, dtype=torch.float32)


def pad(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Give ``[B, H', W', 4]`` with zeros around the pixels, so that whole tiles' patches need no mask."""
    count, channels, height, width = images.shape
    sides = round_up(height, LINES) + WINDOW - 1, round_up(width, _COLUMNS.value) + WINDOW - 1
    padded = images.new_zeros(count, *sides, WINDOW, dtype=dtype)
    padded[:, 1 : height + 1, 1 : width + 1, :channels] = images.permute(0, 2, 3, 1)
    return padded
