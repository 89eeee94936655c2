"""Shear, perspective and the vertical flip, as ``[N, 3, 3]`` matrices from the output to the canvas."""

import torch
from torch import Tensor

from ..ops.augment.canvas import adjugate


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices without ``matmul``, whose TF32 or autocast would move pixels."""
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def affine(like: Tensor, *entries: Tensor | float) -> Tensor:
    """Make matrices from the six entries of their first two rows, each a number or ``[N]`` as ``like``."""
    cells = [x if isinstance(x, Tensor) else torch.full_like(like, x) for x in (*entries, 0, 0, 1)]
    return torch.stack(cells, 1).view(-1, 3, 3)


def shears(x: Tensor, y: Tensor, size: tuple[int, int]) -> Tensor:
    """Shear along x and then along y, about the centre, by angles in radians."""
    (height, width), x, y = size, x.tan(), y.tan()
    return affine(x, 1 + x * y, x, -x * (y * width + height) / 2, y, 1, -y * width / 2)


def vertical_flips(flipped: Tensor, height: int) -> Tensor:
    """Turn over the images where ``flipped`` is 1, and leave those where it is 0."""
    return affine(flipped, 1, 0, 0, 0, 1 - 2 * flipped, height * flipped)


def perspectives(inwards: Tensor, size: tuple[int, int]) -> Tensor:
    """Move each corner ``inwards``: ``[2, 4, N]`` shares of the width and height, clockwise from top left."""
    (height, width), (x, y) = size, inwards
    across, down = (
        torch.stack([x[0], 1 - x[1], 1 - x[2], x[3]]),
        torch.stack([y[0], y[1], 1 - y[2], 1 - y[3]]),
    )
    corners = torch.stack([across * width, down * height, torch.ones_like(across)]).permute(2, 0, 1)
    # Three corners are a projective basis, weighted so that they sum to the fourth.
    basis = torch.stack([corners[..., 0], corners[..., 1], corners[..., 3]], 2)
    weights = product(adjugate(basis), corners[..., 2:3]).mT
    first, second, third = (basis * weights).unbind(2)
    to_output = torch.stack([(second + first) / width, (third + first) / height, -first], 2)
    return adjugate(to_output / to_output[:, 2:, 2:])
