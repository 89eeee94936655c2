"""Random rectangles within an image, for resized crops and for erasing."""

import math

import torch
from torch import Tensor

Range = tuple[float, float]


def random_boxes(uniform: Tensor, size: tuple[int, int], area: Range, aspect: Range) -> Tensor:
    """Turn uniform draws into boxes that fit, with no retries.

    The area is uniform. The aspect is log-uniform over those at which that area fits; where none of
    the allowed ones does, the box takes the nearest and shrinks.

    Args:
        uniform: Draws from 0 to 1, ``[4, N]``.
        size: Height and width of the image.
        area: Least and most share of the image.
        aspect: Least and most width over height.

    Returns:
        x1, y1, x2, y2, ``[N, 4]``.
    """
    height, width = size
    low, high = (math.log(bound * height / width) for bound in aspect)  # relative to the image's own
    log_area = (area[0] + (area[1] - area[0]) * uniform[0]).log()
    log_aspect = log_area.clamp(low, high).lerp((-log_area).clamp(low, high), uniform[1])
    log_sides = torch.stack([log_area + log_aspect, log_area - log_aspect]) / 2
    sides = (log_sides - log_sides.amax(0).clamp_min(0)).exp()
    start = (1 - sides) * uniform[2:]
    end = start + sides
    return torch.stack([start[0] * width, start[1] * height, end[0] * width, end[1] * height], 1)
