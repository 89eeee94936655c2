"""Mosaic augmentation: a random window on four photos, with their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fulgurite import Augment, AugmentParams

_MIN_ZOOM, _MAX_ZOOM, _ASPECT = 0.5, 1.5, 1.25
_SHIFT = 0.3  # of the window from its photo's centre, in that photo's sides
_GAIN, _OFFSET, _TINT = 0.2, 0.06, 0.04  # standard deviations; the last is each channel's own gain
_MIN_VISIBLE = 0.3  # of an object that the window cuts
_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], np.float32)  # of the four photos, x and y


class Targets(NamedTuple):
    """What B mosaics show. Boxes are fractions of the mosaic, and padding has no area.

    Attributes:
        boxes, labels: ``[B, M, 4]`` and ``[B, M]``.
        is_object: False for what may be one, ``[B, M]``.
        tiles: Where each of the four photos lies, ``[B, 4, 4]``.
        background: The weight with which each of them teaches what is not each class, ``[B, 4, C]``.
    """

    boxes: Tensor
    labels: Tensor
    is_object: Tensor
    tiles: Tensor
    background: Tensor


def mosaics(
    pixels: Tensor,
    rows: Sequence[np.ndarray],
    background: np.ndarray,
    augment: Augment,
    rng: np.random.Generator,
    *,
    views: int,
    flip: float,
) -> tuple[Tensor, Targets]:
    """Make ``views`` normalised mosaics around each photo, from it and three more of the batch.

    Args:
        pixels: uint8 ``[N, 3, side, side]``.
        rows: Each photo's boxes, as :func:`pseudo_boxes` gives them.
        background: Each photo's weights, ``[N, C]``.
        augment: Gives the size and the normalisation.
        flip: The probability that a photo is mirrored.
    """
    photos, _, side, _ = pixels.shape
    count = photos * views
    chosen, main = rng.integers(photos, size=(count, 4)), rng.integers(4, size=count)
    chosen[np.arange(count), main] = np.arange(count) % photos
    mirrored: np.ndarray = rng.random((count, 4)) < flip
    zoom = np.exp(
        rng.uniform(np.log(_MIN_ZOOM), np.log(_MAX_ZOOM), (count, 1))
        + rng.uniform(-1, 1, (count, 2)) * np.log(_ASPECT)
    )
    size = np.minimum(1 / zoom, 2)
    centre = _CORNERS[main] + 0.5 + rng.uniform(-_SHIFT, _SHIFT, (count, 2))
    low = (centre - size / 2).clip(0, 2 - size)
    color = np.zeros((count, 3, 4))
    color[..., 1] = rng.normal(0, _GAIN, (count, 1)).clip(-0.6, 0.6) + rng.normal(0, _TINT, (count, 3))
    color[..., 0] = rng.normal(0, _OFFSET, (count, 1)) - color[..., 1].mean(1, keepdims=True) / 4

    moved = [_move_boxes(rows, *each) for each in zip(chosen, mirrored, low, size, strict=True)]
    padded = np.zeros((count, max(1, *map(len, moved)), 6))
    for row, own in zip(padded, moved, strict=True):
        row[: len(own)] = own
    tiles = (np.concatenate([_CORNERS, _CORNERS + 1], 1) - np.tile(low, 2)[:, None]) / np.tile(size, 2)[
        :, None
    ]

    def sent(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32)).to(pixels.device, non_blocking=True)

    quarters = torch.cat([pixels, pixels.flip(3)])[sent(chosen + photos * mirrored).long()]
    canvas = quarters.unflatten(1, (2, 2)).permute(0, 3, 1, 4, 2, 5).reshape(count, 3, 2 * side, 2 * side)
    none, window = (
        pixels.new_zeros(count, 2, dtype=torch.float32),
        np.concatenate([low, low + size], 1) * side,
    )
    params = AugmentParams(none[:, 0], none, none + 1, none[:, 0] > 0, sent(color), window=sent(window))
    boxes = sent(padded)
    targets = Targets(
        boxes[..., :4], boxes[..., 4].long(), boxes[..., 5] > 0, sent(tiles), sent(background[chosen])
    )
    return augment(canvas, params), targets


def _move_boxes(
    rows: Sequence[np.ndarray], chosen: np.ndarray, mirrored: np.ndarray, low: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """The four photos' rows that reach into the window. What is mostly cut off only may be an object."""
    parts = []
    for photo, is_mirrored, corner in zip(chosen, mirrored, _CORNERS, strict=True):
        own = rows[photo].copy()
        if is_mirrored:
            own[:, [0, 2]] = 1 - own[:, [2, 0]]
        own[:, :4] = (own[:, :4] + np.tile(corner - low, 2)) / np.tile(size, 2)
        parts.append(own)
    moved = np.concatenate(parts)
    whole = (moved[:, 2:4] - moved[:, :2]).prod(1)
    moved[:, :4] = moved[:, :4].clip(0, 1)
    visible = (moved[:, 2:4] - moved[:, :2]).prod(1)
    moved[:, 5] *= visible >= _MIN_VISIBLE * whole
    return moved[visible > 0]
