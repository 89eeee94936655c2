"""What one batch's augmentation does, and the packed table in which the kernel reads it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import check_device, check_floats, check_tensor

COLOR_START = 6  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel


@dataclass(frozen=True)
class AugmentParams:
    """One draw for each of N images. Pairs are in x, y order; H and W are the output's.

    Attributes:
        angle: Rotation in radians, clockwise on screen, ``[N]``.
        translate: Shift in pixels, ``[N, 2]``.
        scale: Zoom; above 1 enlarges, ``[N, 2]``.
        flip: Whether to mirror the columns, ``[N]``.
        color: Offset, gain, ramp along the rows and ramp along the columns, ``[N, C, 4]``.
        displacement: Pixels added to each read position, ``[N, 2, H, W]``, or None.
    """

    angle: Tensor
    translate: Tensor
    scale: Tensor
    flip: Tensor
    color: Tensor
    displacement: Tensor | None = None


def check_params(
    params: AugmentParams,
    name: str,
    like: Tensor,
    count: int,
    size: tuple[int, int],
    channels: int | None = None,
) -> None:
    """Require draws for ``count`` images on a canvas of ``size``, on the device of ``like``."""
    if not isinstance(params, AugmentParams):
        raise TypeError(f"params must be AugmentParams, got {type(params).__name__}.")
    shapes = {"angle": [count], "translate": [count, 2], "scale": [count, 2], "flip": [count]}
    if channels is not None:
        shapes["color"] = [count, channels, 4]
    if params.displacement is not None:
        shapes["displacement"] = [count, 2, *size]
    for field, shape in shapes.items():
        value = getattr(params, field)
        (check_tensor if field == "flip" else check_floats)(f"params.{field}", value)
        if list(value.shape) != shape:
            raise ValueError(
                f"params.{field} must have shape {shape} for these {name}, got {list(value.shape)}."
            )
        check_device(f"params.{field}", value, name, like)


def pack(params: AugmentParams, dtype: torch.dtype) -> Tensor:
    """Lay all but the displacement out as ``[N, 6 + 4 * C]``. A flip is any value above 0."""
    parts = (
        params.angle[:, None],
        params.translate,
        params.scale,
        params.flip[:, None],
        params.color.flatten(1),
    )
    return torch.cat([part.detach().to(dtype) for part in parts], 1).contiguous()


def unpack(table: Tensor, displacement: Tensor | None) -> AugmentParams:
    color = table[:, COLOR_START:].unflatten(1, (-1, 4))
    return AugmentParams(table[:, 0], table[:, 1:3], table[:, 3:5], table[:, 5] > 0, color, displacement)
