"""Plan the kernels' passes over the pixels, and launch them.

A pass reads in one way: through the warp, a filter, a policy's op, or as it is. It then takes all following
steps that need only the pixel at hand. Contrast needs the image's mean, which the pass before it sums.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels import augment as kernels
from ..augment_params import JITTER
from ..backend import launcher
from .image_list import memory_format

_COLORS = (*JITTER, "order", "grayscale", "solarize")  # in the order of the kernels' arguments
_GEOMETRY = ("displacement", "window", "homography", "keep")
_AFTER_WARP = frozenset((*_COLORS, "resolution", "policy", "blur"))


@dataclass
class _Pass:
    read: str
    setting: Tensor | None = None
    axis: int = 0
    steps: int = 0


def _empty_output(
    images: Tensor, height: int, width: int, dtype: torch.dtype, table: Tensor, *_: Any
) -> Tensor:
    shape = table.shape[0], images.shape[1], height, width
    return torch.empty(shape, dtype=dtype, device=images.device, memory_format=memory_format(images))


@launcher("augment", _empty_output)
def augment(
    images: Tensor,
    height: int,
    width: int,
    dtype: torch.dtype,
    table: Tensor,
    ranges: Tensor | None,
    names: str,
    values: list[Tensor],
    layout: Tensor | None,
    span: int,
    normalization: Tensor | None,
    padding: str,
    resampling: str,
) -> Tensor:
    """``names`` are those of the optional fields' ``values``, with spaces between: a custom op takes no dict.

    With a ``layout``, ``images`` is the first of a list, and no offset in a channel passes ``span``.
    """
    fields = dict(zip(names.split(), values, strict=True)) if names else {}
    output, erase = _empty_output(images, height, width, dtype, table), fields.get("erase")
    geometry = table, ranges, layout, *map(fields.get, _GEOMETRY)
    colors = [*map(fields.get, _COLORS)]
    if _AFTER_WARP.isdisjoint(fields) or not output.numel():
        kernels.warp_launch.warp(
            images, output, geometry, (normalization, erase, *colors), 0, span, padding, resampling
        )
        return output

    passes, means = _plan(fields), None
    for now, following in zip(passes, [*passes[1:], None], strict=True):
        target, finish = output, (normalization, erase, *colors)
        if following:
            between = torch.uint8 if following.read == "policy" else torch.float32
            target, finish = output.new_empty(output.shape, dtype=between), (None, None, *colors)
        if now.read == "warp":
            sums = kernels.warp_launch.warp(
                images, target, geometry, finish, now.steps, span, padding, resampling
            )
        else:
            statistics = kernels.policy.statistics(images, now.setting) if now.read == "policy" else means
            read = now.read, now.setting, now.axis, statistics
            sums = kernels.adjust.adjust(images, target, *read, finish, now.steps)
        images, means = target, None if sums is None else sums.sum(1)
    return output


def _plan(fields: dict[str, Tensor]) -> list[_Pass]:
    steps, passes = kernels.colors, [_Pass("warp")]
    if "resolution" in fields:
        passes += [_Pass("resolution", fields["resolution"], axis) for axis in (0, 1)]
    if "policy" in fields:
        passes += [_Pass("policy", ops.contiguous()) for ops in fields["policy"].unbind(1)]
    if "contrast" in fields:
        passes[-1].steps |= steps.BEFORE_CONTRAST
        passes.append(_Pass("pixel", steps=steps.FROM_CONTRAST))
    elif any(name in fields for name in (*JITTER, "grayscale")):
        passes[-1].steps |= steps.BEFORE_CONTRAST | steps.FROM_CONTRAST
    if "blur" in fields:
        passes += [_Pass("blur", fields["blur"], axis) for axis in (0, 1)]
    if "solarize" in fields:
        passes[-1].steps |= steps.SOLARIZE
    return passes
