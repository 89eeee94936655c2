"""A 3×3 convolution from RGB to 64 channels, a norm, a PReLU and a second norm, with nothing stored between.

These maps are a face network's largest, and a pixel of them takes only 27 inputs. So each pass computes them
again from the images, and only the last map and its gradient move through memory: about 5 times its bytes in
all, against 17. Three passes go forward, as each norm needs its sums first, and three go back.

A program owns every n-th tile of pixels, laid out as ``[channels, pixels]``: a thread then holds the
coefficients of two channels and not sixteen. The images are padded to 4 channels and the window to 4×4, so a
patch is four aligned runs of 16 numbers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div, multiprocessors, round_up
from .batch_norm_tiles import CHANNELS, MAX_SPLITS, MEAN, SCALE, SHIFT, LaunchConfig

LINES = 8  # the most that a tile has; they are a config's rows
FORWARD = LaunchConfig(LINES, 3, 4, 4)
BACKWARD = (
    LaunchConfig(LINES, 2, 4, 6),
    LaunchConfig(4, 3, 4, 6),
    LaunchConfig(LINES, 2, 4, 4),
)  # pass by pass
WINDOW = 4  # its side, and the channels of a pixel
_COLUMNS, _TAPS = tl.constexpr(16), tl.constexpr(WINDOW**3)


@triton.jit
def _column(table, row):
    return tl.load(table + row * CHANNELS + tl.arange(0, CHANNELS)).to(tl.float32)[:, None]


@triton.jit
def _weights(matrix, images):
    offsets = tl.arange(0, CHANNELS)[:, None] * _TAPS + tl.arange(0, _TAPS)[None, :]
    return tl.load(matrix + offsets).to(images.dtype.element_ty)


@triton.jit
def _tile(step, height, width, LINES: tl.constexpr):
    """Give a tile's image, and the line and column of each of its pixels."""
    across, down = tl.cdiv(width, _COLUMNS), tl.cdiv(height, LINES)
    cell, band = tl.arange(0, LINES * _COLUMNS)[None, :], step // across
    line, column = band % down * LINES + cell // _COLUMNS, step % across * _COLUMNS + cell % _COLUMNS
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
def _subsampled_pixels(source, image, y, x, height, width):
    """Give each pixel's place in ``map[:, :, ::2, ::2]``, and whether it has one."""
    pointers = _pixels(source, image, y // 2, x // 2, (height + 1) // 2, (width + 1) // 2)
    return pointers, (y | x) & 1 == 0


@triton.jit
def _norm_and_prelu(convolved, scale, shift, slope):
    normalized = convolved * scale + shift
    return tl.where(normalized > 0, normalized, slope * normalized), normalized


@triton.jit
def _store_partial_sum(sums, which, total):
    start = (which * tl.num_programs(0) + tl.program_id(0)) * CHANNELS
    tl.store(sums + start + tl.arange(0, CHANNELS), total)


@triton.jit(do_not_specialize=["tiles", "height", "width", "padded_height", "padded_width"])
def _forward(
    images,
    matrix,
    stats,
    slopes,
    next_stats,
    output,
    subsampled,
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
    """Sum the moments for the first norm that has no stats yet; with both, write the output."""
    weights = _weights(matrix, images)
    if stats is not None:
        scale, shift, slope = _column(stats, SCALE), _column(stats, SHIFT), _column(slopes, 0)
    if next_stats is not None:
        next_scale, next_shift = _column(next_stats, SCALE), _column(next_stats, SHIFT)
    else:
        # The moments are taken about the first pixel, as in batch_norm: every column of the sample is that.
        _, y, x = _tile(tiles * 0, height, width, LINES)
        sample = tl.dot(weights, _patches(images, 0, y * 0, x * 0, padded_height, padded_width))
        if stats is not None:
            sample = _norm_and_prelu(sample, scale, shift, slope)[0]
        pivot = tl.max(sample, 1)
        first, second = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)

    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        image, y, x = _tile(step, height, width, LINES)
        mask = _is_inside(y, x, height, width, RAGGED)
        value = tl.dot(weights, _patches(images, image, y, x, padded_height, padded_width))
        if stats is not None:
            value = _norm_and_prelu(value, scale, shift, slope)[0]
        if next_stats is None:
            offset = tl.where(mask, value - pivot[:, None], 0.0)
            first += tl.sum(offset, 1)
            second += tl.sum(offset * offset, 1)
        else:
            tl.store(_pixels(output, image, y, x, height, width), value * next_scale + next_shift, mask)
            pointers, is_subsampled = _subsampled_pixels(subsampled, image, y, x, height, width)
            tl.store(pointers, value, mask & is_subsampled)

    if next_stats is None:
        _store_partial_sum(sums, 0, first)
        _store_partial_sum(sums, 1, second)
        if tl.program_id(0) == 0:
            _store_partial_sum(sums, 2, pivot)


@triton.jit(do_not_specialize=["tiles", "height", "width", "padded_height", "padded_width"])
def _backward(
    images,
    matrix,
    stats,
    slopes,
    next_stats,
    gradient,
    subsampled_grad,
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
    scale, shift, slope = _column(stats, SCALE), _column(stats, SHIFT), _column(slopes, 0)
    if next_corrections is None:
        mean = _column(next_stats, MEAN)
    else:
        mean, next_scale = _column(stats, MEAN), _column(next_stats, SCALE)
        next_x_factor, next_constant = _column(next_corrections, 0), _column(next_corrections, 1)
    if corrections is None:
        weight_grad = tl.zeros((CHANNELS,), tl.float32)
        bias_grad, slope_grad = weight_grad, weight_grad
    else:
        x_factor, constant = _column(corrections, 0), _column(corrections, 1)
        matrix_grad = tl.zeros((CHANNELS, _TAPS), tl.float32)

    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        image, y, x = _tile(step, height, width, LINES)
        mask = _is_inside(y, x, height, width, RAGGED)
        patches = _patches(images, image, y, x, padded_height, padded_width)
        convolved = tl.dot(weights, patches)
        activated, normalized = _norm_and_prelu(convolved, scale, shift, slope)
        grad = tl.load(_pixels(gradient, image, y, x, height, width), mask, 0).to(tl.float32)
        if next_corrections is None:
            weight_grad += tl.sum(grad * (activated - mean), 1)
            bias_grad += tl.sum(grad, 1)
        else:
            pointers, is_subsampled = _subsampled_pixels(subsampled_grad, image, y, x, height, width)
            grad = grad * next_scale + tl.load(pointers, mask & is_subsampled, 0).to(tl.float32)
            grad += tl.where(mask, activated * next_x_factor + next_constant, 0.0)
            prelu_grad = tl.where(normalized > 0, grad, slope * grad)
            if corrections is None:
                weight_grad += tl.sum(prelu_grad * (convolved - mean), 1)
                bias_grad += tl.sum(prelu_grad, 1)
                slope_grad += tl.sum(tl.minimum(normalized, 0.0) * grad, 1)
            else:
                prelu_grad = tl.where(mask, prelu_grad * scale + (convolved * x_factor + constant), 0.0)
                matrix_grad = tl.dot(prelu_grad.to(patches.dtype), patches.T, matrix_grad)

    if corrections is None:
        _store_partial_sum(sums, 0, weight_grad)
        _store_partial_sum(sums, 1, bias_grad)
        if next_corrections is not None:
            _store_partial_sum(sums, 2, slope_grad)
    else:
        rows = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
        tl.store(sums + rows * _TAPS + tl.arange(0, _TAPS)[None, :], matrix_grad)


class StemKernels:
    """Launches the forward and backward passes over one batch.

    Args:
        padded: From :func:`pad`.
        matrix: The convolution's weights for the padded window, ``[64, 64]``.
        size: The images' own height and width.
    """

    def __init__(self, padded: Tensor, matrix: Tensor, size: tuple[int, int]) -> None:
        self._inputs, self._size = (padded, matrix), size

    def moments(self, stats: Tensor | None = None, slopes: Tensor | None = None) -> Tensor:
        """Give the partial moments of the convolution or, with its norm's stats, of the activation."""
        sums = self._empty(2 * self._grid(FORWARD)[1] + 1, CHANNELS.value)
        self._launch(_forward, FORWARD, stats, slopes, None, None, None, sums)
        return sums

    def write(self, all_stats: tuple[Tensor, ...], output: Tensor, subsampled: Tensor) -> None:
        """Write the result, and every second row and column of the activation.

        ``all_stats`` are the first norm's, the slopes, and the second norm's.
        """
        self._launch(_forward, FORWARD, *all_stats, output, subsampled, None)

    def reduce(
        self, all_stats: tuple[Tensor, ...], gradients: tuple[Tensor, ...], *corrections: Tensor
    ) -> Tensor:
        """Give partial sums for the second norm, the first or the matrix, as ``corrections`` grow."""
        known, channels = len(corrections), CHANNELS.value
        _, splits = self._grid(BACKWARD[known])
        sums = (
            self._empty(splits, channels, _TAPS.value)
            if known == 2
            else self._empty(2 + known, splits, channels)
        )
        self._launch(
            _backward, BACKWARD[known], *all_stats, *gradients, *corrections, *[None] * (2 - known), sums
        )
        return sums

    def _grid(self, config: LaunchConfig) -> tuple[int, int]:
        """Give the tiles and the programs."""
        (height, width), padded = self._size, self._inputs[0]
        tiles = len(padded) * ceil_div(height, config.rows) * ceil_div(width, _COLUMNS.value)
        return tiles, min(
            tiles, multiprocessors(padded.get_device()) * config.programs_per_sm, MAX_SPLITS.value
        )

    def _launch(self, kernel: Any, config: LaunchConfig, *tensors: Tensor | None) -> None:
        (tiles, programs), (height, width) = self._grid(config), self._size
        ragged = bool(height % config.rows or width % _COLUMNS.value)
        scalars = tiles, height, width, *self._inputs[0].shape[1:3], config.rows, config.stages, ragged
        launch(kernel, programs, (*self._inputs, *tensors), scalars, num_warps=config.warps)

    def _empty(self, *shape: int) -> Tensor:
        return self._inputs[0].new_empty(shape, dtype=torch.float32)


def pad(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Give ``[B, H', W', 4]`` with zeros around the pixels, so that whole tiles' patches need no mask."""
    count, channels, height, width = images.shape
    sides = round_up(height, LINES) + WINDOW - 1, round_up(width, _COLUMNS.value) + WINDOW - 1
    padded = images.new_zeros(count, *sides, WINDOW, dtype=dtype)
    padded[:, 1 : height + 1, 1 : width + 1, :channels] = images.permute(0, 2, 3, 1)
    return padded
