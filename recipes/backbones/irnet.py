"""AdaFace's residual network, with the state-dict keys of its checkpoints and of CVLface's."""

import math

from torch import Tensor, nn

from fulgurite.models.iresnet import BLOCKS_PER_STAGE

DEPTHS = (18, 34, 50, 100)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.shortcut_layer: nn.Module = nn.MaxPool2d(1, stride) if stride > 1 else nn.Identity()
        if inputs != width:
            projection = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.shortcut_layer = nn.Sequential(projection, nn.BatchNorm2d(width))
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.PReLU(width),
            nn.Conv2d(width, width, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.res_layer(x) + self.shortcut_layer(x)


class IRNet(nn.Module):
    """Map images ``[B, 3, H, W]`` to embeddings ``[B, embedding_size]``.

    It differs from IResNet in two places: the first shortcut only subsamples, and the last norm has no bias.

    Args:
        depth: 18, 34, 50 or 100, which AdaFace calls 101.
        embedding_size: Width of the output.
        image_size: ``(H, W)``. The last feature map is flattened, not pooled, so this sizes the linear layer.
        dropout: Probability of dropping a feature before that layer.
    """

    def __init__(
        self,
        depth: int = 50,
        *,
        embedding_size: int = 512,
        image_size: tuple[int, int] = (112, 112),
        dropout: float = 0.4,
    ) -> None:
        super().__init__()
        if depth not in DEPTHS:
            raise ValueError(f"There is no IRNet of depth {depth!r}. Choose 18, 34, 50 or 100.")
        stem = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.input_layer = nn.Sequential(stem, nn.BatchNorm2d(64), nn.PReLU(64))
        self.body, inputs = nn.Sequential(), 64
        for width, blocks in zip((64, 128, 256, 512), BLOCKS_PER_STAGE[depth], strict=True):
            for block in range(blocks):
                self.body.append(_Block(inputs, width, stride=1 if block else 2))
                inputs = width
        self.output_layer = nn.Sequential(
            nn.BatchNorm2d(512),
            nn.Dropout(dropout),
            nn.Flatten(),
            nn.Linear(512 * math.prod(math.ceil(side / 16) for side in image_size), embedding_size),
            nn.BatchNorm1d(embedding_size, affine=False),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.output_layer(self.body(self.input_layer(images)))
