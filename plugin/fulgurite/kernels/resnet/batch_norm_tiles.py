"""How the BatchNorm kernels go through a channels-last map, seen as ``[rows, channels]``.

A program owns 64 channels and every n-th tile of rows; the programs that share tiles make a *lane*. So all
programs move through memory together, upwards or downwards. A pass that starts where the last one ended
finds its first tiles in the cache. Each lane leaves one partial sum a channel, which a second, tiny kernel
adds up in a fixed order.

A norm's *table* is ``[4, C]``: the batch's mean and inverse deviation, and the scale and shift that apply it.
A map's *corners* are ``map[:, :, ::2, ::2]``, all that a strided 1×1 shortcut reads.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..tiling import NORM_CHANNELS, ceil_div, multiprocessors

CHANNELS = tl.constexpr(NORM_CHANNELS)
MOST_LANES = tl.constexpr(1024)
SUMMED_CHANNELS = tl.constexpr(4)  # by one program of the second kernel
MEAN, INVERSE_DEVIATION, SCALE, SHIFT = (tl.constexpr(row) for row in range(4))  # the rows of a norm's table


class Pace(NamedTuple):
    """A kind of pass's rows a tile, tiles in flight, warps, and programs a multiprocessor."""

    rows: int
    stages: int
    warps: int
    resident: int

    def grid(self, source: Tensor) -> tuple[int, int, int]:
        """Give the rows of ``source``, the lanes and the programs."""
        channels = source.shape[1]
        rows, columns = source.numel() // channels, channels // CHANNELS.value
        lanes = max(multiprocessors(source.get_device()) * self.resident // columns, 1)
        lanes = min(lanes, ceil_div(rows, self.rows), MOST_LANES.value)
        return rows, lanes, lanes * columns


@triton.jit
def own_share(channels):
    """Give this program's lane, the number of lanes, and its channels."""
    columns = channels // CHANNELS
    own = tl.program_id(0) % columns * CHANNELS + tl.arange(0, CHANNELS)
    return tl.program_id(0) // columns, tl.num_programs(0) // columns, own


@triton.jit
def tile_rows(turn, rows, downwards, ROWS: tl.constexpr):
    tile = tl.where(downwards != 0, tl.cdiv(rows, ROWS) - 1 - turn, turn)
    return tile * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def corner_rows(row, height, width):
    """Give each row's place in ``map[:, :, ::2, ::2]``, and whether it has one."""
    line, x = row // width, row % width
    image, y = line // height, line % height
    return (image * ((height + 1) // 2) + y // 2) * ((width + 1) // 2) + x // 2, (x | y) & 1 == 0


@triton.jit
def places(row, channels, own):
    return row.to(tl.int64) * channels + own[None, :]


@triton.jit
def per_channel(table, row, channels, own):
    return tl.load(table + row * channels + own).to(tl.float32)[None, :]


@triton.jit
def leave_sum(sums, which, terms, lane, lanes, channels, own):
    tl.store(sums + (which * lanes + lane) * channels + own, tl.sum(terms, 0))


@triton.jit
def total(sums, which, lanes, channels, own):
    lane = tl.arange(0, MOST_LANES)[:, None]
    return tl.sum(tl.load(sums + (which * lanes + lane) * channels + own[None, :], lane < lanes, 0), 0)
