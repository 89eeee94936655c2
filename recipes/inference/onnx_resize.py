"""Resize or crop to ``augment.size`` with operations that the oldest ONNX opset has."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from .network import Network


class ExportableResize(nn.Module):
    """Crops, pads or resizes normalised images as the network's ``augment`` does outside training.

    Each of those acts on rows and on columns alone, so it is a matrix on either side of the image.
    """

    rows: Tensor
    columns: Tensor
    padding: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        image_sizes, augment = network.image_sizes, network.augment
        rows, columns = (
            _matrix(*lengths, augment.resize, augment.antialias)
            for lengths in zip(image_sizes.decoded, image_sizes.model_input, strict=True)
        )
        black = augment(torch.zeros(1, 3, *image_sizes.decoded, dtype=torch.uint8))
        self.register_buffer("rows", rows.T.contiguous())
        self.register_buffer("columns", columns)
        self.register_buffer("padding", black * torch.outer(rows.sum(0), columns.sum(0)).eq(0))

    def forward(self, images: Tensor) -> Tensor:
        return self.rows @ images @ self.columns + self.padding


def _matrix(before: int, after: int, resize: bool, antialias: bool) -> Tensor:
    """Each old pixel's weight in each new one, ``[before, after]``."""
    if resize and antialias and after < before:
        return interpolate(torch.eye(before)[None, None], (before, after), mode="bilinear", antialias=True)[
            0, 0
        ]
    if resize:
        return interpolate(torch.eye(before)[None], after, mode="linear")[0]
    offset = (after - before) // 2
    return pad(torch.eye(before), (offset, after - before - offset))
