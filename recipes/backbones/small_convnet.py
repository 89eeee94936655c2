"""A network small enough to train on a CPU in seconds."""

import math

from torch import Tensor, nn


def _unit(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class SmallConvNet(nn.Module):
    """Map images ``[B, 3, H, W]`` of about 8 to 32 pixels a side to embeddings ``[B, embedding_size]``.

    Args:
        embedding_size: Width of the output.
        image_size: ``(H, W)``. The first layer halves images above 16 pixels, and keeps smaller ones whole.
        width: Channels of the first of four convolutions; the last has four times as many.
    """

    def __init__(
        self, *, embedding_size: int = 128, image_size: tuple[int, int] = (32, 32), width: int = 32
    ) -> None:
        super().__init__()
        stride = 2 if min(image_size) > 16 else 1
        self.trunk = nn.Sequential(
            _unit(3, width, stride),
            _unit(width, 2 * width, stride=2),
            _unit(2 * width, 2 * width, stride=1),
            _unit(2 * width, 4 * width, stride=2),
        )
        cells = math.prod(math.ceil(side / (4 * stride)) for side in image_size)
        self.fc = nn.Linear(4 * width * cells, embedding_size, bias=False)
        self.features = nn.BatchNorm1d(embedding_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.fc(self.trunk(images).flatten(1)))
