"""How the BatchNorm kernels tile a channels-last feature map, seen as ``[rows, channels]``.

The rows are split n ways, as in a split-K product: a program owns 64 channels and every n-th tile of rows. So
all programs move through memory together, forwards or in reverse. A pass that starts where the last one ended
finds its first tiles in the cache. Each split writes one partial sum a channel, which a second, tiny kernel
adds up in a fixed order.

``stats`` is ``[4, C]``: the batch's mean and inverse deviation, and the scale and shift that apply the norm.
``subsampled`` is ``map[:, :, ::2, ::2]``, all that a strided 1×1 shortcut reads.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import NORM_CHANNELS, ceil_div, multiprocessors

CHANNELS = tl.constexpr(NORM_CHANNELS)
MAX_SPLITS = tl.constexpr(1024)
SUMMED_CHANNELS = tl.constexpr(4)  # by one program of the second kernel
_MERGED_SPLITS, _MERGED_ROWS = 256, tl.constexpr(32)
MEAN, INVSTD, SCALE, SHIFT = (tl.constexpr(row) for row in range(4))  # the rows of stats


class LaunchConfig(NamedTuple):
    """The rows a tile, pipeline stages, warps, and programs a multiprocessor of one kind of pass."""

    rows: int
    stages: int
    warps: int
    programs_per_sm: int

    def grid(self, source: Tensor) -> tuple[int, int, int]:
        """Give the rows of ``source``, the splits and the programs."""
        channels = source.shape[1]
        rows, columns = source.numel() // channels, channels // CHANNELS.value
        splits = max(multiprocessors(source.get_device()) * self.programs_per_sm // columns, 1)
        splits = min(splits, ceil_div(rows, self.rows), MAX_SPLITS.value)
        return rows, splits, splits * columns


@triton.jit
def program_channels(channels):
    """Give this program's split, the number of splits, and its channels."""
    columns = channels // CHANNELS
    channel = tl.program_id(0) % columns * CHANNELS + tl.arange(0, CHANNELS)
    return tl.program_id(0) // columns, tl.num_programs(0) // columns, channel


@triton.jit
def tile_rows(step, rows, reverse, ROWS: tl.constexpr):
    tile = tl.where(reverse != 0, tl.cdiv(rows, ROWS) - 1 - step, step)
    return tile * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def subsampled_rows(row, height, width):
    """Give each row's place in ``map[:, :, ::2, ::2]``, and whether it has one."""
    line, x = row // width, row % width
    image, y = line // height, line % height
    return (image * ((height + 1) // 2) + y // 2) * ((width + 1) // 2) + x // 2, (x | y) & 1 == 0


@triton.jit
def row_offsets(row, channels, channel):
    return row.to(tl.int64) * channels + channel[None, :]


@triton.jit
def per_channel(table, row, channels, channel):
    return tl.load(table + row * channels + channel).to(tl.float32)[None, :]


@triton.jit
def store_partial_sum(sums, which, terms, split, splits, channels, channel):
    tl.store(sums + (which * splits + split) * channels + channel, tl.sum(terms, 0))


@triton.jit
def load_splits(sums, which, splits, channels, channel):
    split = tl.arange(0, MAX_SPLITS)[:, None]
    return tl.load(sums + (which * splits + split) * channels + channel[None, :], split < splits, 0)


@triton.jit
def sum_splits(sums, which, splits, channels, channel):
    return tl.sum(load_splits(sums, which, splits, channels, channel), 0)


@triton.jit(do_not_specialize=["splits", "peak_kind"])
def _merge(sums, merged, splits, peak_kind, channels, MERGED: tl.constexpr):
    group, _, channel = program_channels(channels)
    kind, is_peak = group // MERGED, group // MERGED == peak_kind
    total = tl.zeros((_MERGED_ROWS, CHANNELS), tl.float32)
    for first in range(group % MERGED, splits, MERGED * _MERGED_ROWS):
        split = first + MERGED * tl.arange(0, _MERGED_ROWS)[:, None]
        terms = tl.load(
            sums + row_offsets(kind.to(tl.int64) * splits + split, channels, channel), split < splits, 0
        )
        total = tl.where(is_peak, tl.maximum(total, terms), total + terms)
    tl.store(merged + group * channels + channel, tl.where(is_peak, tl.max(total, 0), tl.sum(total, 0)))


def merge_splits(sums: Tensor, *, peak: bool) -> Tensor:
    """Bring ``[kinds, splits, C]`` within ``MAX_SPLITS``. With ``peak``, the last kind holds maxima."""
    kinds, splits, channels = sums.shape
    if splits <= MAX_SPLITS.value:
        return sums
    merged = sums.new_empty(kinds, _MERGED_SPLITS, channels)
    scalars = splits, kinds - peak, channels, _MERGED_SPLITS
    launch(_merge, merged.numel() // CHANNELS.value, (sums, merged), scalars)
    return merged
