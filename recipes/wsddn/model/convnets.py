"""VGG16 and the ResNets, from timm."""

import math
from typing import Any

from torch import Tensor, nn

from ...backbones.timm_models import create_timm_model
from ...config.overrides import expand_home
from .trunk import Trunk

_POOL4, _POOL5 = 23, 30  # places in VGG16's layers
_FIXED_LAYERS = 10  # conv1 and conv2, which the published detectors never tune


class Vgg16(Trunk):
    """VGG16 without pool4, for which conv5 is ``dilated``. Its fc6 and fc7 are the detector's hidden layers.

    ``name`` is as for ``timm.create_model``, a folder in timm's layout, or torchvision's file of weights.
    """

    channels, stride = 512, 8

    def __init__(
        self,
        name: str = "vgg16.tv_in1k",
        *,
        pretrained: bool = True,
        dilated: bool = True,
        frozen: bool = False,
        lr_factor: float = 1.0,
    ) -> None:
        super().__init__(frozen=frozen, lr_factor=lr_factor)
        if (file := expand_home(name)).is_file():
            model, _ = _create("vgg16", pretrained, pretrained_cfg_overlay={"file": str(file)})
            self.architecture = "vgg16"
        else:
            model, self.architecture = _create(name, pretrained)
        if len(getattr(model, "features", ())) != _POOL5 + 1:
            raise ValueError(f"{name} is not a VGG16 without BatchNorm.")
        conv5 = model.features[_POOL4 + 1 : _POOL5]
        for layer in conv5[::2] if dilated else ():
            layer.dilation = layer.padding = (2, 2)
        self.layers = nn.Sequential(*model.features[:_POOL4], *conv5)
        self.layers[: None if frozen else _FIXED_LAYERS].requires_grad_(False)
        self._hidden = _as_linear(model.pre_logits.fc1), _as_linear(model.pre_logits.fc2)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def hidden_layers(self, inputs: int, width: int) -> tuple[nn.Linear, nn.Linear]:
        if inputs != self._hidden[0].in_features:
            raise ValueError("VGG16's fc6 needs pool_size=7.")
        return vars(self).pop("_hidden")  # else the student would copy their 0.5 GB with the trunk


class ResNet(Trunk):
    """A timm ResNet whose last stage is dilated, for a stride of 16. ``name`` may be a folder."""

    stride = 16

    def __init__(
        self,
        name: str = "resnet50.a1_in1k",
        *,
        pretrained: bool = True,
        frozen: bool = False,
        lr_factor: float = 0.1,
    ) -> None:
        super().__init__(frozen=frozen, lr_factor=lr_factor)
        self.net, self.architecture = _create(name, pretrained, output_stride=self.stride)
        self.channels = self.net.num_features
        self.mean, self.std = (list(self.net.pretrained_cfg[key]) for key in ("mean", "std"))
        self.requires_grad_(not frozen)

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features(images)


def _create(name: str, pretrained: bool, **options: Any) -> tuple[Any, str | None]:
    """Give the model and, if ``name`` is a folder, the name of its architecture."""
    if not (folder := expand_home(name)).is_dir():
        return create_timm_model(name, pretrained, **options), None
    model = create_timm_model(f"local-dir:{folder}", pretrained, **options)
    return model, model.pretrained_cfg["architecture"]


def _as_linear(convolution: Any) -> nn.Linear:
    outputs, *window = convolution.weight.shape
    layer = nn.Linear(math.prod(window), outputs, device="meta")
    layer.weight, layer.bias = nn.Parameter(convolution.weight.detach().flatten(1)), convolution.bias
    return layer
