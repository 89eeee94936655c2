"""How well each box fits one whole object on a class's map."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_SIDE = 64  # of the maps
_SURROUND_SCALE, _SURROUND_MARGIN = 1.2, 0.02  # times a box's size, plus a share of the image on each side
_DENSITY, _COMPLETENESS, _OWNERSHIP = 0.5, 2.0, 0.35  # exponents
_BORDER, _AT_BORDER = 0.01, 0.85  # a factor for each side that lies this near the image's


def objectness(maps: Tensor, boxes: Tensor, present: Tensor) -> Tensor:
    """Score the boxes from 0 to 1, ``[B, R, K]``, by the product of three measures.

    Density, the map's mean in the box, is low for a loose box or a group. Completeness, the box's share of
    the map in and just around it, is low for a part. Ownership, its density over that of the photo's densest
    class there, is low for an object of another class. Nothing beyond the image
    speaks against a box, so each side on the border costs a little.

    Args:
        maps: From 0 to 1, ``[B, K, size, size]``.
        boxes: As fractions of the image, ``[B, R, 4]``.
        present: False for the maps that are padding, ``[B, K]``.
    """
    with torch.autocast(maps.device.type, enabled=False):
        maps = F.adaptive_avg_pool2d(maps.float(), min(_MAX_SIDE, maps.shape[3])) * present[..., None, None]
        centre, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        reach = size * (_SURROUND_SCALE / 2) + _SURROUND_MARGIN
        inside, around = (
            _integral(maps, boxes),
            _integral(maps, torch.cat([centre - reach, centre + reach], 2)),
        )
        density = (inside / size.prod(2, keepdim=True).clamp_min(1e-8) + 0.01) / 1.01
        completeness = ((inside + 1e-6) / (around + 1e-6)).clamp_min(0.01)
        ownership = density / density.amax(2, keepdim=True)
        at_border = (torch.cat([boxes[..., :2], 1 - boxes[..., 2:]], 2) < _BORDER).sum(2, keepdim=True)
        return density**_DENSITY * completeness**_COMPLETENESS * ownership**_OWNERSHIP * _AT_BORDER**at_border


def overlap_with_cells(low: Tensor, high: Tensor, cells: int) -> Tensor:
    """The length that spans ``[...]`` share with each of an axis' equal cells, ``[..., cells]``."""
    edges = torch.linspace(0, 1, cells + 1, device=low.device)
    return (high[..., None].minimum(edges[1:]) - low[..., None].maximum(edges[:-1])).clamp_min(0)


def _integral(maps: Tensor, boxes: Tensor) -> Tensor:
    """Of each map over each box, on an image of area 1: ``[B, R, K]``."""
    columns, rows = overlap_with_cells(boxes[..., :2], boxes[..., 2:], maps.shape[3]).unbind(2)
    return ((rows[:, None] @ maps) * columns[:, None]).sum(3).mT
