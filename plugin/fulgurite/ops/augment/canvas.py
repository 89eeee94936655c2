"""The sampling grid of an augmentation, in plain torch: where each output pixel reads."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..augment_params import AugmentParams

Size = int | Sequence[int] | None
PADDINGS = ("zeros", "edge", "reflect")


class SamplingGrid(NamedTuple):
    """Positions are ``[N, H, W]``, in pixel indices."""

    source: Tensor
    x: Tensor  # within the source
    y: Tensor
    u: Tensor  # on the canvas, for the colour ramps
    v: Tensor
    inside: Tensor  # false where the output is 0

    def gather(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Read the source at whole positions, giving ``[N, C, H, W]``."""
        channels, _, width = self.source.shape[1:]
        index = (rows * width + columns).flatten(1)[:, None].expand(-1, channels, -1)
        return self.source.flatten(2).gather(2, index).unflatten(2, rows.shape[1:])


def canvas_size(size: Size, image_size: Sequence[int]) -> tuple[int, int]:
    """Turn a ``size`` argument into a height and a width."""
    if size is None:
        return image_size[0], image_size[1]
    plain = size.tolist() if hasattr(type(size), "tolist") else size  # type: ignore[union-attr]
    sides = list(plain) if isinstance(plain, Sequence) else [plain, plain]
    if len(sides) != 2 or not all(hasattr(type(side), "__index__") and side > 0 for side in sides):
        raise ValueError(f"size must be a positive integer or a (height, width) pair of them, got {size!r}.")
    return operator.index(sides[0]), operator.index(sides[1])


def reads_whole_image(params: AugmentParams, padding: str) -> bool:
    """Say whether the warp can reach the parts of the image that lie off the canvas."""
    return params.window is not None or padding != "zeros"


def sampling_grid(
    images: Tensor, params: AugmentParams, size: tuple[int, int], padding: str, dtype: torch.dtype
) -> SamplingGrid:
    """Find what ``[N, C, h, w]`` images are read from, and where, with arithmetic in ``dtype``."""
    height, width = size
    top, left = (height - images.shape[2]) // 2, (width - images.shape[3]) // 2
    u, v = _canvas_positions(params, size, dtype)
    if not reads_whole_image(params, padding):
        canvas = F.pad(images, (left, width - images.shape[3] - left, top, height - images.shape[2] - top))
        inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        u, v = _clamped(u, width), _clamped(v, height)
        return SamplingGrid(canvas.contiguous(), u, v, u, v, inside)

    x, y = u - left, v - top
    if params.window is not None:
        x1, y1, x2, y2 = params.window.to(dtype)[..., None, None].unbind(1)
        x, y = x1 + (u + 0.5) * ((x2 - x1) / width) - 0.5, y1 + (v + 0.5) * ((y2 - y1) / height) - 0.5
    rows, columns = images.shape[2:]
    inside = torch.ones_like(x, dtype=torch.bool)
    if padding == "zeros":
        inside = (x >= -0.5) & (x < columns - 0.5) & (y >= -0.5) & (y < rows - 0.5)
    elif padding == "reflect":
        x, y = _reflected(x, columns), _reflected(y, rows)
    return SamplingGrid(images.contiguous(), _clamped(x, columns), _clamped(y, rows), u, v, inside)


def box_mask(boxes: Tensor, images: Tensor) -> Tensor:
    """Say which pixels of ``[N, C, H, W]`` images have their centres in the ``[N, 4]`` boxes."""
    x1, y1, x2, y2 = boxes[..., None, None, None].unbind(1)
    y, x = (torch.arange(side, dtype=boxes.dtype, device=boxes.device) + 0.5 for side in images.shape[2:])
    return (x >= x1) & (x < x2) & (y[:, None] >= y1) & (y[:, None] < y2)


def project(matrices: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """Multiply the vectors x, y, 1 by ``[..., 3, 3]`` matrices."""
    return tuple(row[..., 0] * x + row[..., 1] * y + row[..., 2] for row in matrices.unbind(-2))


def adjugate(matrices: Tensor) -> Tensor:
    """Give the inverses of ``[N, 3, 3]`` matrices times their determinants. torch's own wait for the GPU."""
    return torch.linalg.cross(matrices.roll(-1, 1), matrices.roll(-2, 1)).mT.contiguous()


def _canvas_positions(
    params: AugmentParams, size: tuple[int, int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    height, width = size
    angle = params.angle.to(dtype)[:, None, None]
    shift_x, shift_y = params.translate.to(dtype)[:, :, None, None].unbind(1)
    zoom_x, zoom_y = params.scale.to(dtype)[:, :, None, None].unbind(1)
    column, row = (torch.arange(side, dtype=dtype, device=angle.device) for side in (width, height))
    row = row[:, None]
    if params.homography is not None:
        x, y, depth = project(params.homography.to(dtype)[:, None, None], column + 0.5, row + 0.5)
        column, row = x / depth - 0.5, y / depth - 0.5
    p, q = (column - width / 2 - shift_x) / zoom_x, (row - height / 2 - shift_y) / zoom_y
    u = p * angle.cos() + q * angle.sin() + width / 2
    v = q * angle.cos() - p * angle.sin() + height / 2
    if params.displacement is not None:
        u, v = u + params.displacement[:, 0].to(dtype), v + params.displacement[:, 1].to(dtype)
    flip = params.flip[:, None, None] > 0
    return torch.where(flip, u.flip(2), u), torch.where(flip, v.flip(2), v)


def _clamped(position: Tensor, side: int) -> Tensor:
    return position.where(position > 0, 0).clamp_max(side - 1)  # NaN becomes 0


def _reflected(position: Tensor, side: int) -> Tensor:
    """Mirror about the centres of the first and the last pixel."""
    period = max(2 * (side - 1), 1)
    return (position - period * (position / period + 0.5).floor()).abs()
