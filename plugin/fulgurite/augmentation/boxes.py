"""Rectangles in an image: random ones for crops and erasing, and those that fit it to the output."""

import math

import torch
from torch import Tensor

Range = tuple[float, float]


def random_boxes(uniform: Tensor, size: tuple[int, int] | Tensor, area: Range, aspect: Range) -> Tensor:
    """Turn uniform draws into boxes that fit, with no retries.

    The area is uniform. The aspect is log-uniform over those at which that area fits; where none of
    the allowed ones does, the box takes the nearest and shrinks.

    Args:
        uniform: Draws from 0 to 1, ``[4, N]``.
        size: Height and width of the images, or of each, ``[2, N]``.
        area: Least and most share of the image.
        aspect: Least and most width over height.

    Returns:
        x1, y1, x2, y2, ``[N, 4]``.
    """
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
    return torch.stack([start[0] * width, start[1] * height, end[0] * width, end[1] * height], 1)


def fitted_windows(sizes: Tensor, size: tuple[int, int], fit: str, crop_fraction: float) -> Tensor:
    """Give the box ``[N, 4]`` of each image that fills an output of ``size``. ``sizes`` is ``[2, N]``.

    The resized image and its offset are whole pixels, rounded as torchvision's ``Resize`` and ``CenterCrop``
    round them. To pad, the box reaches beyond the image.
    """
    (rows, columns), (height, width) = sizes, size
    if fit == "stretch":
        return torch.stack([torch.zeros_like(rows)] * 2 + [columns, rows], 1)
    if fit == "crop":
        least_height, least_width = (int(side / crop_fraction + 1e-6) for side in size)
        new_width = (least_height * columns / rows).floor().clamp_min(least_width)
        new_height = (least_width * rows / columns).floor().clamp_min(least_height)
        left, top = ((new_width - width) / 2).round(), ((new_height - height) / 2).round()
    else:
        new_width = (height * columns / rows).round().clamp(1, width)
        new_height = (width * rows / columns).round().clamp(1, height)
        left, top = ((new_width - width) / 2).floor(), ((new_height - height) / 2).floor()
    across, down = columns / new_width, rows / new_height
    return torch.stack([left * across, top * down, (left + width) * across, (top + height) * down], 1)


def cutmix_boxes(uniform: Tensor, share: Tensor, size: tuple[int, int]) -> Tensor:
    """Give boxes of whole pixels that cover ``share`` of the output, less what reaches beyond it.

    They have its aspect, and their centres are where the ``uniform`` draws ``[2, N]`` say.
    """
    half, spans = share.sqrt() / 2, []
    for place, side in zip(uniform, size[::-1], strict=True):
        center, reach = (place * side).floor(), (half * side).floor()
        spans.append(((center - reach).clamp_min(0), (center + reach).clamp_max(side)))
    return torch.stack([spans[0][0], spans[1][0], spans[0][1], spans[1][1]], 1)
