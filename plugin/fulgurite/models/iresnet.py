"""The residual network of the ArcFace paper, with the state-dict keys of arcface_torch's ``backbone.pt``."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat.torch import has_hooks
from ..ops.backend import use_triton
from ..ops.resnet.batch_norm import is_fusable, join_and_normalize, normalize_and_activate
from ..ops.resnet.conv import Conv, Fp8Conv, fastest_exact, why_not_fp8
from ..ops.resnet.stem import compute_dtype, stem

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    200: (6, 26, 60, 6),
}
_TRUNK = ("conv1", "bn1", "prelu", "layer1", "layer2", "layer3", "layer4", "bn2")
# What the fused kernels take for granted of a module in the trunk. An instance has no forward of its own.
_FIXED_ATTRIBUTES = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    *("padding_mode", "num_features", "num_parameters", "forward"),
)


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
    """ArcFace's ResNet, from images ``[B, 3, H, W]`` to embeddings ``[B, embedding_size]``.

    In training on a GPU its BatchNorms, PReLUs and additions run as fused kernels. It is plain torch in eval
    mode, on a CPU, under export and ``torch.compile``, and if a layer of its trunk is replaced, has a hook,
    or is a frozen or synchronised BatchNorm. The state dict is the same either way.

    Args:
        depth: 18, 34, 50, 100 or 200.
        embedding_size: Width of the output.
        image_size: ``(H, W)``. The last feature map is flattened, not pooled, so this sizes ``fc``.
        dropout: Probability of dropping a feature before ``fc``.
        precision: None leaves it to autocast. With ``"fp8"`` the 3×3 convolutions take 8-bit operands in
            training, which needs 16-bit autocast and an H100 or newer. Weights and eval mode stay the same.

    Attributes:
        fused: Set it to False to train in plain torch.
    """

    fused = True
    precision: str | None = None

    def __init__(
        self,
        depth: int = 18,
        *,
        embedding_size: int = 512,
        image_size: tuple[int, int] = (112, 112),
        dropout: float = 0.0,
        precision: str | None = None,
    ) -> None:
        super().__init__()
        if depth not in BLOCKS_PER_STAGE:
            depths = ", ".join(map(str, BLOCKS_PER_STAGE))
            raise ValueError(f"There is no IResNet of depth {depth!r}. Choose one of {depths}.")
        if precision not in (None, "fp8"):
            raise ValueError(
                f'IResNet has no precision={precision!r}. Choose None or "fp8"; for 16 bits, use '
                'torch.autocast or Trainer(precision="bf16-mixed").'
            )
        if isinstance(embedding_size, bool) or embedding_size < 1:  # arcface_torch's first is pretrained
            raise ValueError(f"embedding_size must be 1 or more, but is {embedding_size!r}.")
        self.depth, self.precision, blocks = depth, precision, BLOCKS_PER_STAGE[depth]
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
        self._standard_layout = _layout(self._trunk_modules())

    def stem(self, images: Tensor) -> Tensor:
        return self.prelu(self.bn1(self.conv1(images)))

    def blocks(self) -> list[ResidualBlock]:
        return [module for module in self.modules() if isinstance(module, ResidualBlock)]

    def is_standard(self) -> bool:
        """Whether the trunk is as this class builds it. The fused kernels know no other."""
        return self._is_standard(self._trunk_modules())

    def forward(self, images: Tensor) -> Tensor:
        if self._can_fuse(images):
            x = self._fused_trunk(images)
        else:
            x = self.bn2(self.layer4(self.layer3(self.layer2(self.layer1(self.stem(images))))))
        # flatten() gives channel, row, column order in any memory format, as published weights expect.
        return self.features(self.fc(self.dropout(x.flatten(1))))

    def _trunk_modules(self) -> list[nn.Module]:
        return [module for name in _TRUNK for module in getattr(self, name).modules()]

    def _is_standard(self, trunk: list[nn.Module]) -> bool:
        return type(self) is IResNet and "stem" not in vars(self) and _layout(trunk) == self._standard_layout

    def _can_fuse(self, images: Tensor) -> bool:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(images, Tensor)
        if is_traced or not self.training:
            return False
        fuses = self.fused and self._suits_kernels(images)
        if self.precision == "fp8" and torch.is_grad_enabled():
            if reason := why_not_fp8(images.device, compute_dtype(images)):
                raise RuntimeError(
                    f'IResNet cannot train with precision="fp8": {reason}. Set precision=None.'
                )
            if not fuses and len(images) > 1:
                warnings.warn(
                    'IResNet trains without precision="fp8" while it is not fused: with fused=False, in a '
                    "subclass, or if a layer of its trunk is replaced, has a hook, or is a frozen or "
                    "synchronised BatchNorm.",
                    stacklevel=1,
                )
        return fuses

    def _suits_kernels(self, images: Tensor) -> bool:
        if images.ndim != 4 or len(images) < 2 or not images.is_floating_point() or not use_triton(images):
            return False
        trunk = self._trunk_modules()
        norms = (module for module in trunk if type(module) is nn.BatchNorm2d)
        return self._is_standard(trunk) and all(map(is_fusable, norms)) and not has_hooks(trunk)

    def _fused_trunk(self, images: Tensor) -> Tensor:
        """The feature map after ``bn2``.

        An op reaches from a norm to the convolution after it, and the end of a block and the start of the
        next are one op, so this loop runs across the blocks.
        """
        blocks: list[Any] = [*self.layer1, *self.layer2, *self.layer3, *self.layer4]
        x, skip = stem(images, self.conv1, self.bn1, self.prelu, blocks[0].bn1)
        in_fp8 = self.precision == "fp8" and not why_not_fp8(x.device, x.dtype)
        kind = Fp8Conv if in_fp8 else fastest_exact(x)
        x = blocks[0].conv1(x)  # 8 bits would gain little here, and be nearest to the pixels
        conv1: Conv | None = None
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            conv2 = kind(block.conv2)
            x = normalize_and_activate(x, block.bn2, block.prelu, before=conv1, after=conv2)
            skip_norm = None
            if _has_shortcut(block):
                shortcut, skip_norm = block.downsample
                skip = F.conv2d(skip, shortcut.weight)  # its stride has been taken already
            conv1 = None if following is None else kind(following.conv1)
            x, skip = join_and_normalize(
                x,
                block.bn3,
                self.bn2 if following is None else following.bn1,
                skip=skip,
                skip_norm=skip_norm,
                strided=following is not None and _has_shortcut(following),
                before=conv2,
                after=conv1,
            )
        return x


def _has_shortcut(block: ResidualBlock) -> bool:
    return isinstance(block.downsample, nn.Sequential)


def _layout(modules: list[nn.Module]) -> list[tuple[Any, ...]]:
    return [
        (type(m), isinstance(m, nn.Conv2d) and m.bias is None, *map(vars(m).get, _FIXED_ATTRIBUTES))
        for m in modules
    ]


def iresnet18(embedding_size: int = 512, *, precision: str | None = None) -> IResNet:
    """IResNet-18 for 112×112 faces, arcface_torch's ``r18``. The arguments are :class:`IResNet`'s."""
    return IResNet(18, embedding_size=embedding_size, precision=precision)


def iresnet34(embedding_size: int = 512, *, precision: str | None = None) -> IResNet:
    """IResNet-34 for 112×112 faces, arcface_torch's ``r34``. The arguments are :class:`IResNet`'s."""
    return IResNet(34, embedding_size=embedding_size, precision=precision)


def iresnet50(embedding_size: int = 512, *, precision: str | None = None) -> IResNet:
    """IResNet-50 for 112×112 faces, arcface_torch's ``r50``. The arguments are :class:`IResNet`'s."""
    return IResNet(50, embedding_size=embedding_size, precision=precision)


def iresnet100(embedding_size: int = 512, *, precision: str | None = None) -> IResNet:
    """IResNet-100 for 112×112 faces, arcface_torch's ``r100``. The arguments are :class:`IResNet`'s."""
    return IResNet(100, embedding_size=embedding_size, precision=precision)


def iresnet200(embedding_size: int = 512, *, precision: str | None = None) -> IResNet:
    """IResNet-200 for 112×112 faces, arcface_torch's ``r200``. The arguments are :class:`IResNet`'s."""
    return IResNet(200, embedding_size=embedding_size, precision=precision)
