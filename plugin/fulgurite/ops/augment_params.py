"""What one batch's augmentation does, and the packed form in which the kernels read it.

Pickles of ``AugmentParams`` name this module, which keeps it outside ``augment/``.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import augment as kernels
from .backend import use_triton_eagerly
from .checks import FLOAT_DTYPES, check_device, check_floats, check_tensor

COLOR_START = 6  # a row of the table is angle, tx, ty, sx, sy, flip, then 4 terms a channel
JITTER = ("brightness", "contrast", "saturation", "hue")
# The fields that may be None, and their shapes after N. A displacement's and a policy's vary.
OPTIONAL: dict[str, list[int]] = {
    **{name: [4] for name in ("window", "erase", "keep", "order", "cutmix")},
    **{name: [] for name in ("resolution", *JITTER, "grayscale", "blur", "solarize", "mix")},
    **{"homography": [3, 3], "displacement": [], "policy": []},
}


@dataclass(frozen=True)
class AugmentParams:
    """The random parameters of an augmentation, for each of N images.

    Pairs are in x, y order, and boxes are x1, y1, x2, y2; H and W are the output's. A field that is None
    leaves its step out.

    Attributes:
        angle: Rotation in radians, clockwise on screen, ``[N]``.
        translate: Shift in pixels, ``[N, 2]``.
        scale: Zoom; above 1 enlarges, ``[N, 2]``.
        flip: Whether to flip horizontally, ``[N]``.
        color: Offset, gain, ramp along the rows and ramp along the columns, ``[N, C, 4]``.
        displacement: Pixels added to each read position, ``[N, 2, H, W]``.
        window: The box of the image that is stretched over the canvas, ``[N, 4]``.
            With None the image is centred on the canvas at its own size.
        erase: A box of the output to set to 0, ``[N, 4]``.
        homography: Takes a position x, y, 1 of the unflipped output to where it reads the rotated, shifted
            and zoomed image, ``[N, 3, 3]``. It holds shear, perspective and the vertical flip.
        keep: A box of the output around which all is black, ``[N, 4]``.
        resolution: The share of its height and width that the image is reduced to and enlarged from, ``[N]``.
        policy: The number and the magnitude of each of K operations, ``[N, K, 2]``.
        brightness, contrast, saturation: Factors, of which 1 changes nothing, ``[N]``.
        hue: A shift in turns, ``[N]``.
        order: Those four come in rising order of these numbers, ``[N, 4]``; with None, as listed.
        grayscale: Whether to remove the colour, ``[N]``.
        blur: A Gaussian's sigma in pixels, or 0, ``[N]``.
        solarize: The value from which pixels are inverted, ``[N]``.
        mix: The share of the batch's previous image in this one and in its label, ``[N]``.
        cutmix: A box that is taken from that image, ``[N, 4]``. Where it is empty, the two are blended.
    """

    angle: Tensor
    translate: Tensor
    scale: Tensor
    flip: Tensor
    color: Tensor
    displacement: Tensor | None = None
    window: Tensor | None = None
    erase: Tensor | None = None
    homography: Tensor | None = None
    keep: Tensor | None = None
    resolution: Tensor | None = None
    policy: Tensor | None = None
    brightness: Tensor | None = None
    contrast: Tensor | None = None
    saturation: Tensor | None = None
    hue: Tensor | None = None
    order: Tensor | None = None
    grayscale: Tensor | None = None
    blur: Tensor | None = None
    solarize: Tensor | None = None
    mix: Tensor | None = None
    cutmix: Tensor | None = None


class PackedParams(NamedTuple):
    """Contiguous draws.

    Attributes:
        table: ``[N, 6 + 4 * C]``; a flip in it is any value above 0.
        ranges: The middle and the spread of each column, ``[6 + 4 * C, 2]``, if the table is still
            standard normal noise. The kernel then shapes it, which saves three launches.
        fields: Those of ``OPTIONAL`` that are not None.
    """

    table: Tensor
    ranges: Tensor | None
    fields: dict[str, Tensor]

    def shaped_table(self) -> Tensor:
        """Give the noise its ranges: uniform for the geometry, and normal for the colours."""
        if self.ranges is None:
            return self.table
        if use_triton_eagerly(self.table):
            return kernels.draws.table(self.table, self.ranges)
        uniform = torch.erf(self.table[:, :COLOR_START] * 0.5**0.5)
        noise = torch.cat([uniform, self.table[:, COLOR_START:]], 1)
        return self.ranges[:, 0].addcmul(self.ranges[:, 1], noise)

    def unpack(self) -> AugmentParams:
        table = self.shaped_table()
        count, terms = table.shape[0], table.shape[1] - COLOR_START
        angle, translate, scale, flip, color = table.split_with_sizes((1, 2, 2, 1, terms), 1)
        color = color.view(count, terms // 4, 4)
        return AugmentParams(angle.squeeze(1), translate, scale, flip.squeeze(1).gt(0), color, **self.fields)

    def rows(self, start: int, end: int) -> "PackedParams":
        """The draws of these images alone."""
        return PackedParams(
            self.table[start:end], self.ranges, {k: x[start:end] for k, x in self.fields.items()}
        )

    def where(self, chosen: Tensor, others: "PackedParams") -> "PackedParams":
        """Keep the draws of the ``chosen`` images, ``[N]``. The rest get those of ``others``, or zeros."""
        fields = {
            name: own.where(chosen.view(-1, *[1] * (own.dim() - 1)), others.fields.get(name, 0))
            for name, own in self.fields.items()
        }
        return PackedParams(self.shaped_table().where(chosen[:, None], others.table), None, fields)


def optional_fields(params: AugmentParams) -> dict[str, Tensor]:
    return {name: value for name in OPTIONAL if (value := getattr(params, name)) is not None}


def pack(params: AugmentParams, dtype: torch.dtype) -> PackedParams:
    columns = params.angle, params.translate, params.scale, params.flip, params.color.flatten(1)
    table = torch.column_stack([_constant(column, dtype) for column in columns]).contiguous()
    fields = {
        name: _constant(value, value.dtype if name == "displacement" else dtype).contiguous()
        for name, value in optional_fields(params).items()
    }
    return PackedParams(table, None, fields)


def _constant(value: Tensor, dtype: torch.dtype) -> Tensor:
    """``value.detach().to(dtype)``, without the microseconds that each takes to do nothing."""
    return value.detach().to(dtype) if value.requires_grad or value.dtype != dtype else value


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
    shapes.update({field: [count, *OPTIONAL[field]] for field in optional_fields(params)})
    if params.displacement is not None:
        shapes["displacement"] = [count, 2, *size]
    if isinstance(params.policy, Tensor):
        shapes["policy"] = [count, params.policy.shape[1] if params.policy.dim() == 3 else 1, 2]
    if params.cutmix is not None and params.mix is None:
        raise ValueError("params.cutmix needs params.mix: the share of each image that its box covers.")
    device = like.device
    for field, shape in shapes.items():
        value = getattr(params, field)
        if not isinstance(value, Tensor) or value.dtype not in FLOAT_DTYPES:
            check = check_tensor if field in ("flip", "order", "grayscale") else check_floats
            check(f"params.{field}", value)
        if [*value.shape] != shape:
            raise ValueError(
                f"params.{field} must have shape {shape} for these {name}, got {list(value.shape)}."
            )
        if value.device != device:
            check_device(f"params.{field}", value, name, like)
