"""Random rectangles within an image: for resized crops and erasing, and with their shares for mixing."""

import math

import torch
from torch import Tensor

from ...kernels import augment as kernels
from ..backend import use_triton_eagerly

Range = tuple[float, float]


def random_boxes(
    uniform: Tensor,
    size: tuple[int, int] | Tensor,
    area: Range,
    aspect: Range,
    lots: Tensor | None = None,
    chance: float = 1,
) -> Tensor:
    """Turn uniform draws into boxes that fit, with no retries.

    The area is uniform. The aspect is log-uniform over those at which that area fits; where none of
    the allowed ones does, the box takes the nearest and shrinks.

    Args:
        uniform: Draws from 0 to 1, ``[4, N]``.
        size: Height and width of the images, or of each, ``[2, N]``.
        area: Least and most share of the image.
        aspect: Least and most width over height.
        lots: More such draws, ``[N]``. A box is all zeros unless its lot is below ``chance``.
        chance: See ``lots``.

    Returns:
        x1, y1, x2, y2, ``[N, 4]``.
    """
    if use_triton_eagerly(uniform):
        sizes, shared = (size, (1, 1)) if isinstance(size, Tensor) else (None, size)
        settings = *area, *map(math.log, aspect), *shared, chance
        return kernels.draws.boxes(uniform, sizes, lots, tuple(map(float, settings)))
    height, width = size
    low: float | Tensor
    high: float | Tensor
    if isinstance(size, Tensor):  # the bounds are relative to the image's own aspect
        own = (size[0] / size[1]).log()
        low, high = own + math.log(aspect[0]), own + math.log(aspect[1])
    else:
        low, high = (math.log(bound * height / width) for bound in aspect)
    log_area = (area[0] + (area[1] - area[0]) * uniform[0]).log()
    log_aspect = log_area.clamp(low, high).lerp((-log_area).clamp(low, high), uniform[1])  # type: ignore[arg-type]
    log_sides = torch.stack([log_area + log_aspect, log_area - log_aspect]) / 2
    sides = (log_sides - log_sides.amax(0).clamp_min(0)).exp()
    start = (1 - sides) * uniform[2:]
    end = start + sides
    boxes = torch.stack([start[0] * width, start[1] * height, end[0] * width, end[1] * height], 1)
    return boxes if lots is None else boxes * (lots < chance)[:, None]


def random_mixes(
    uniform: Tensor, size: tuple[int, int], mixup: float, cutmix: float, chance: float
) -> tuple[Tensor, Tensor]:
    """Turn uniform draws ``[6, N]`` into the other image's share, ``[N]``, and CutMix's boxes, ``[N, 4]``.

    A box is whole pixels about a uniform centre, with the output's aspect. What lies outside is cut off.
    torch cannot draw from Beta(α, α) with a generator, so that comes from Student's t by the polar method.
    """
    cut_chance, (height, width) = bool(cutmix) / (bool(mixup) + bool(cutmix)), size
    if use_triton_eagerly(uniform):
        return kernels.draws.mixes(uniform, tuple(map(float, (mixup, cutmix, cut_chance, chance, *size))))
    is_mixed, is_cut = uniform[0] < chance, uniform[1] < cut_chance
    radial = ((1 - uniform[2]).log() / torch.where(is_cut, float(cutmix), float(mixup))).exp()
    cos = (2 * math.pi * uniform[3]).cos()
    share = (1 + cos * ((1 - radial) / (radial + (1 - radial) * cos * cos).clamp_min(1e-30)).sqrt()) / 2
    share = share.clamp(0, 1) * is_mixed
    half, spans = share.sqrt() / 2 * is_cut, []
    for place, side in zip(uniform[4:], (width, height), strict=True):
        center, reach = (place * side).floor(), (half * side).floor()
        spans.append(((center - reach).clamp_min(0), (center + reach).clamp_max(side)))
    (left, right), (top, bottom) = spans
    share = torch.where(is_cut, (right - left) * (bottom - top) / (height * width), share)
    return share, torch.stack([left, top, right, bottom], 1)
