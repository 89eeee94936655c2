"""Read and colour the images on their sampling grid, in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..augment_params import AugmentParams
from .canvas import SamplingGrid, sampling_grid
from .colors import can_look_at


def warp(
    images: Tensor, params: AugmentParams, size: tuple[int, int], padding: str, resampling: str
) -> Tensor:
    """Give ``[N, C, *size]`` in the dtype of the draws, with uint8 brought to 0..1."""
    dtype, (height, width) = params.angle.dtype, size
    grid = sampling_grid(images, params, size, padding, dtype)
    most = max(images.shape[2] / height, images.shape[3] / width)
    if params.window is not None and (resampling == "pillow" or (resampling == "triangle" and most > 1)):
        most = max(most, 1)
        x1, y1, x2, y2 = params.window.unbind(1)
        reach_x, reach_y = ((x2 - x1).abs() / width).clamp(1, most), ((y2 - y1).abs() / height).clamp(1, most)
        value = _antialiased(grid, reach_x, reach_y, math.ceil(2 * most), resampling == "pillow")
    else:
        value = _bilinear(grid)
    value = value / (255 if images.dtype == torch.uint8 else 1)
    offset, contrast, row_ramp, column_ramp = params.color[..., None, None].unbind(2)
    ramps = row_ramp * (grid.v[:, None] - height / 2) + column_ramp * (grid.u[:, None] - width / 2)
    return (value * (1 + contrast) + offset + ramps).where(grid.inside[:, None], 0)


def _bilinear(grid: SamplingGrid) -> Tensor:
    left, top, dtype = grid.x.long(), grid.y.long(), grid.x.dtype
    right = (left + 1).clamp_max(grid.source.shape[3] - 1)
    bottom = (top + 1).clamp_max(grid.source.shape[2] - 1)
    across, down = (grid.x - left)[:, None], (grid.y - top)[:, None]
    upper = grid.gather(top, left).to(dtype).lerp(grid.gather(top, right).to(dtype), across)
    lower = grid.gather(bottom, left).to(dtype).lerp(grid.gather(bottom, right).to(dtype), across)
    return upper.lerp(lower, down)


def _antialiased(grid: SamplingGrid, reach_x: Tensor, reach_y: Tensor, taps: int, rounds: bool) -> Tensor:
    """Average under a triangle that reaches so far, ``[N]``, to each side, over at most ``taps``² pixels."""
    (rows, columns), x, y = grid.source.shape[2:], grid.x, grid.y
    if can_look_at(x) and x.numel():
        taps = math.ceil(2 * reach_x.maximum(reach_y).nan_to_num(1).max().item())
        if (x == x[:, :1]).all() and (y == y[..., :1]).all():  # unrotated: many times quicker
            narrower = _level(_blend_rows(grid.source.mT, _taps(x[:, :1], reach_x, columns, taps)), rounds)
            return _level(_blend_rows(narrower.mT, _taps(y[:, None, :, 0], reach_y, rows, taps)), rounds)
    total, column_taps = x.new_zeros(()), _taps(x, reach_x, columns, taps)
    for row, row_weight in _taps(y, reach_y, rows, taps):
        line = x.new_zeros(())
        for column, weight in column_taps:
            line = line + grid.gather(row, column).to(x.dtype) * weight[:, None]
        total = total + _level(line, rounds) * row_weight[:, None]
    return _level(total, rounds)


def _level(values: Tensor, rounds: bool) -> Tensor:
    """A half goes up, also when float32 has left it a little short."""
    return (values + 0.501).floor() if rounds else values


def _blend_rows(images: Tensor, taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Give K weighted sums of whole rows, by ``taps`` of shape ``[N, 1, K]``."""
    count, channels, height, width = images.shape
    rows, weights = (torch.stack(part, 3) for part in zip(*taps, strict=True))
    rows = rows + height * torch.arange(count * channels, device=rows.device).view(count, channels, 1, 1)
    table = images.to(weights.dtype, memory_format=torch.contiguous_format).reshape(-1, width)
    sums = F.embedding_bag(
        rows.flatten(0, 2), table, mode="sum", per_sample_weights=weights.expand_as(rows).flatten(0, 2)
    )
    return sums.view(count, channels, -1, width)


def _taps(positions: Tensor, reach: Tensor, side: int, taps: int) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: each tap's pixel and weight, ``[N, H, W]``. Those on the image share the whole."""
    reach, steps = reach[:, None, None], torch.arange(min(taps, side), device=positions.device)
    pixels = ((positions - reach).floor() + 1).clamp_min(0) + steps[:, None, None, None]
    weights = (1 - (pixels - positions).abs() / reach).clamp_min(0) * (pixels < side)
    return list(zip(pixels.long().clamp(0, side - 1), weights / weights.sum(0), strict=True))
