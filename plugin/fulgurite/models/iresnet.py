"""The residual network of the ArcFace paper, with the state-dict keys of arcface_torch's ``backbone.pt``."""

import math

import torch
from torch import Tensor, nn

from ..errors import UserError
from .fused_iresnet import can_fuse, fused_trunk

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    200: (6, 26, 60, 6),
}


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions added to their input. The second has the stride; nothing follows the sum."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.prelu = nn.PReLU(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
            )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(hidden)) + self.downsample(x)


def _stage(inputs: int, width: int, blocks: int) -> nn.Sequential:
    rest = (ResidualBlock(width, width, stride=1) for _ in range(blocks - 1))
    return nn.Sequential(ResidualBlock(inputs, width, stride=2), *rest)


class IResNet(nn.Module):
    """Map images ``[B, 3, H, W]`` to embeddings ``[B, embedding_size]``.

    Args:
        depth: 18, 34, 50, 100 or 200.
        embedding_size: Width of the output.
        image_size: ``(H, W)``. The last feature map is flattened, not pooled, so this sizes ``fc``.
        dropout: Probability of dropping a feature before ``fc``.

    Attributes:
        fused: Whether training takes the fused kernels where it can. Only if :meth:`is_standard`.
    """

    fused = False

    def __init__(
        self,
        depth: int = 18,
        *,
        embedding_size: int = 512,
        image_size: tuple[int, int] = (112, 112),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if depth not in BLOCKS_PER_STAGE:
            depths = ", ".join(map(str, BLOCKS_PER_STAGE))
            raise UserError(f"There is no IResNet of depth {depth!r}. Choose one of {depths}.")
        self.depth, blocks = depth, BLOCKS_PER_STAGE[depth]
        self.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.prelu = nn.PReLU(64)
        self.layer1 = _stage(64, 64, blocks[0])
        self.layer2 = _stage(64, 128, blocks[1])
        self.layer3 = _stage(128, 256, blocks[2])
        self.layer4 = _stage(256, 512, blocks[3])
        self.bn2 = nn.BatchNorm2d(512)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(512 * math.prod(math.ceil(side / 16) for side in image_size), embedding_size)
        self.features = nn.BatchNorm1d(embedding_size)
        self.features.weight.requires_grad_(False)

    def stem(self, images: Tensor) -> Tensor:
        return self.prelu(self.bn1(self.conv1(images)))

    def blocks(self) -> list[ResidualBlock]:
        return [module for module in self.modules() if isinstance(module, ResidualBlock)]

    def is_standard(self) -> bool:
        """Whether the trunk is as this class builds it. The fused kernels know no other."""
        if type(self) is not IResNet:
            return False
        with torch.device("meta"):
            built = IResNet(self.depth)
        trunk = "conv1", "bn1", "prelu", "layer1", "layer2", "layer3", "layer4", "bn2"
        ours, theirs = (
            [(type(part), part.extra_repr()) for name in trunk for part in net.get_submodule(name).modules()]
            for net in (self, built)
        )
        return ours == theirs

    def forward(self, images: Tensor) -> Tensor:
        if self.fused and can_fuse(self, images):
            x = fused_trunk(self, images)
        else:
            x = self.bn2(self.layer4(self.layer3(self.layer2(self.layer1(self.stem(images))))))
        # flatten() gives channel, row, column order in any memory format, as published weights expect.
        return self.features(self.fc(self.dropout(x.flatten(1))))
