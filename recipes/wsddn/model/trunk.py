"""The base class of detection backbones, and a tiny one."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class Trunk(nn.Module):
    """Maps images ``[N, 3, H, W]`` to features ``[N, channels, H / stride, W / stride]``.

    Attributes:
        stride: The images' sides are multiples of it.
        frozen: No weight learns, so features can be kept between epochs.
        lr_factor: Otherwise, the trunk's learning rate over the heads'.
        mean, std: The normalisation that the weights were trained with.
        architecture: timm's name for it, if its weights came from a folder or file.
        has_attention: Whether it has ``with_attention``.
    """

    channels: int
    stride: int
    architecture: str | None = None
    has_attention = False
    with_attention: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Gives the features, and the class token's attention to each cell, ``[N, h, w]``."""
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # ImageNet's

    def __init__(self, *, frozen: bool, lr_factor: float) -> None:
        super().__init__()
        if lr_factor <= 0:
            raise ValueError(f"lr_factor must be above 0, not {lr_factor}. To train nothing, set frozen.")
        self.frozen, self.lr_factor = frozen, lr_factor

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: images come a few at a time, too few for BatchNorm's statistics."""
        return super().train(False)

    def hidden_layers(self, inputs: int, width: int) -> tuple[nn.Linear, nn.Linear]:
        """The two layers that each box's pooled features go through."""
        return nn.Linear(inputs, width), nn.Linear(width, width)


class WrappedTrunk(Trunk):
    """Any module that gives feature maps. Its own ``mean`` and ``std`` count, if it has them."""

    def __init__(self, net: nn.Module, channels: int, stride: int, *, frozen: bool, lr_factor: float) -> None:
        super().__init__(frozen=frozen, lr_factor=lr_factor)
        self.net, self.channels, self.stride = net, channels, stride
        self.mean, self.std = getattr(net, "mean", self.mean), getattr(net, "std", self.std)
        if frozen:
            self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


class TinyTrunk(Trunk):
    """Three convolutions, for small and simple images on a CPU."""

    stride = 4

    def __init__(self, *, channels: int = 16, frozen: bool = False, lr_factor: float = 1.0) -> None:
        super().__init__(frozen=frozen, lr_factor=lr_factor)
        if channels < 1:
            raise ValueError(f"channels must be at least 1, not {channels}.")
        self.channels = channels
        self.layers = nn.Sequential()
        for inputs, kernel, stride in ((3, 4, 2), (channels, 4, 2), (channels, 3, 1)):
            convolution = nn.Conv2d(inputs, channels, kernel, stride, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            self.layers.extend([convolution, nn.LeakyReLU(0.1)])
        self.requires_grad_(not frozen)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
