"""The weights that a backbone starts from when it has no pretrained ones."""

from torch import nn

from fulgurite.models import IResNet

from .mobilefacenet import MobileFaceNet


def initialize(backbone: nn.Module, init: str) -> None:
    """Follow the key ``init``. Backbones that arcface_torch does not have keep their own weights.

    Before a BatchNorm, a step turns a convolution's weights by an angle that falls with their norm squared.
    So a published learning rate holds only with the published initialisation.
    """
    for module in backbone.modules() if init == "arcface_torch" else ():
        if isinstance(backbone, IResNet) and isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=0.1)
        elif isinstance(backbone, MobileFaceNet) and isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
