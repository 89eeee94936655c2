"""A batch's proposals and tags, and the encoding of box regression."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LOG_SCALE = math.log(8)


class Regions(NamedTuple):
    """B images' boxes, padded to the R of the image that has most.

    Attributes:
        boxes: x1, y1, x2, y2 as fractions of the image, ``[B, R, 4]``. All have an area.
        valid: False for padding, and for what augmentation moved off the image, ``[B, R]``.
        counts: How many boxes each image has before its padding.
        confidence: From 0 to 1, ``[B, R]``, if the proposals have any.
        drawn: If a person drew any, those are an image's first boxes. Their classes, or −1, ``[B, D]``.
    """

    boxes: Tensor
    valid: Tensor
    counts: list[int]
    confidence: Tensor | None = None
    drawn: Tensor | None = None

    def drawn_for(self, tags: "Tags") -> Tensor | None:
        """Whether each of the first boxes was drawn for each present class, ``[B, D, K]``."""
        if self.drawn is None:
            return None
        is_class = (self.drawn[..., None] == tags.classes[:, None]) & tags.present[:, None]
        return is_class & self.valid[:, : self.drawn.shape[1], None]


class Tags(NamedTuple):
    """B images' classes. Work on the K that are present does not grow with the C that there are.

    Attributes:
        labels: 1 where a class is present, float32 ``[B, C]``.
        classes: Each image's present classes, then absent ones as padding, ``[B, K]``.
        present: False for that padding, ``[B, K]``.
    """

    labels: Tensor
    classes: Tensor
    present: Tensor

    @classmethod
    def of(cls, labels: Tensor) -> "Tags":
        """Build from multi-hot ``labels``, before they move to a GPU, where finding K would wait."""
        ordered = labels.sort(dim=1, descending=True, stable=True)
        max_tags = max(1, int(labels.sum(1).max()))
        return cls(labels, ordered.indices[:, :max_tags].contiguous(), ordered.values[:, :max_tags] > 0)

    def select(self, scores: Tensor) -> Tensor:
        """Gather the present classes' scores: ``[B, R, C]`` gives ``[B, R, K]``."""
        return scores.gather(2, self.classes[:, None].expand(-1, scores.shape[1], -1))


def mirrored(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], -1)


def encode_boxes(boxes: Tensor, targets: Tensor) -> Tensor:
    """Regression deltas ``[..., 4]``: the centre's shift in box sizes, and the log of the growth."""
    size = boxes[..., 2:] - boxes[..., :2]
    moved = targets - boxes
    shift, growth = moved[..., :2] + moved[..., 2:], targets[..., 2:] - targets[..., :2]
    return torch.cat([shift / (2 * size), (growth / size).log()], -1)


def decode_boxes(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply the deltas of :func:`encode_boxes`, keeping the result within the image."""
    size = boxes[..., 2:] - boxes[..., :2]
    centre = boxes[..., :2] + size * (0.5 + deltas[..., :2])
    half = size * deltas[..., 2:].clamp_max(_MAX_LOG_SCALE).exp() / 2
    return torch.cat([centre - half, centre + half], -1).clamp(0, 1)
