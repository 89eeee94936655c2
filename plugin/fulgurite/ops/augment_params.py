"""What one batch's augmentation does, and the packed form in which the kernel reads it.

Pickles of ``AugmentParams`` name this module, which keeps it outside ``augment/``.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_device, check_floats, check_tensor

COLOR_START = 6  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel


@dataclass(frozen=True)
class AugmentParams:
    """The random parameters of an augmentation, for each of N images.

    Pairs are in x, y order; H and W are the output's.

    Attributes:
        angle: Rotation in radians, clockwise on screen, ``[N]``.
        translate: Shift in pixels, ``[N, 2]``.
        scale: Zoom; above 1 enlarges, ``[N, 2]``.
        flip: Whether to flip horizontally, ``[N]``.
        color: Offset, gain, ramp along the rows and ramp along the columns, ``[N, C, 4]``.
        displacement: Pixels added to each read position, ``[N, 2, H, W]``, or None.
        window: The box x1, y1, x2, y2 of the image that is stretched over the canvas, ``[N, 4]``.
            With None the image is centred on the canvas at its own size.
        erase: A box x1, y1, x2, y2 of the output to set to 0, ``[N, 4]``, or None.
    """

    angle: Tensor
    translate: Tensor
    scale: Tensor
    flip: Tensor
    color: Tensor
    displacement: Tensor | None = None
    window: Tensor | None = None
    erase: Tensor | None = None


class PackedParams(NamedTuple):
    """Contiguous draws.

    Attributes:
        table: ``[N, 6 + 4 * C]``; a flip in it is any value above 0.
        ranges: The middle and the spread of each column, ``[6 + 4 * C, 2]``, if the table is still
            standard normal noise. The kernel then shapes it, which saves three launches.
    """

    table: Tensor
    displacement: Tensor | None = None
    window: Tensor | None = None
    erase: Tensor | None = None
    ranges: Tensor | None = None

    def shaped(self) -> "PackedParams":
        """Give the noise its ranges: uniform for the geometry, and normal for the colours."""
        if self.ranges is None:
            return self
        uniform = torch.erf(self.table[:, :COLOR_START] * 0.5**0.5)
        noise = torch.cat([uniform, self.table[:, COLOR_START:]], 1)
        return self._replace(table=self.ranges[:, 0].addcmul(self.ranges[:, 1], noise), ranges=None)

    def unpack(self) -> AugmentParams:
        table, optional = self.shaped().table, (self.displacement, self.window, self.erase)
        color = table[:, COLOR_START:].unflatten(1, (-1, 4))
        return AugmentParams(table[:, 0], table[:, 1:3], table[:, 3:5], table[:, 5] > 0, color, *optional)

    def where(self, chosen: Tensor, others: "PackedParams") -> "PackedParams":
        """Keep the draws of the ``chosen`` images, ``[N]``. The rest get those of ``others``, or zeros."""
        fields: list = []
        for own, other in zip(self.shaped(), others, strict=True):
            if own is not None:
                own = own.where(chosen.view(-1, *[1] * (own.dim() - 1)), 0 if other is None else other)
            fields.append(own)
        return PackedParams(*fields)


def pack(params: AugmentParams, dtype: torch.dtype) -> PackedParams:
    columns = [
        params.angle[:, None],
        params.translate,
        params.scale,
        params.flip[:, None],
        params.color.flatten(1),
    ]
    table = torch.cat([column.detach().to(dtype) for column in columns], 1).contiguous()
    optional = params.displacement, params.window, params.erase
    return PackedParams(table, *[None if x is None else x.detach().contiguous() for x in optional])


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
    optional = {"displacement": [count, 2, *size], "window": [count, 4], "erase": [count, 4]}
    shapes.update({field: shape for field, shape in optional.items() if getattr(params, field) is not None})
    for field, shape in shapes.items():
        value = getattr(params, field)
        (check_tensor if field == "flip" else check_floats)(f"params.{field}", value)
        if list(value.shape) != shape:
            raise ValueError(
                f"params.{field} must have shape {shape} for these {name}, got {list(value.shape)}."
            )
        check_device(f"params.{field}", value, name, like)
