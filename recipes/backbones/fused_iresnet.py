"""Train an IResNet's own modules through fused kernels, leaving only the convolutions to torch.

Most of a plain step goes on norms, PReLUs and additions that each read and write a whole map. Here the end of
a block and the start of the next are one op, so the fused walk runs across the blocks and not inside them.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulgurite.ops.backend import use_triton
from fulgurite.ops.resnet.batch_norm import is_fusable, join_and_normalize, normalize_and_activate
from fulgurite.ops.resnet.stem import stem

if TYPE_CHECKING:
    from .iresnet import IResNet


def can_fuse(net: "IResNet", images: Tensor) -> bool:
    """False while tracing, off the Triton path, and where any norm is frozen or synchronised."""
    if not net.training or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    norms = [net.bn1, net.bn2]
    for block in net.blocks():
        norms += [block.bn1, block.bn2, block.bn3, *_shortcut(block)[1:]]
    return len(images) > 1 and use_triton(images) and all(map(is_fusable, norms))


def fused_trunk(net: "IResNet", images: Tensor) -> Tensor:
    """Give the last map, after ``net.bn2``."""
    blocks = net.blocks()
    normal, skip = stem(images, net.conv1, net.bn1, net.prelu, blocks[0].bn1)
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        hidden = normalize_and_activate(block.conv1(normal), block.bn2, block.prelu)
        skip_norm = None
        if shortcut := _shortcut(block):  # its stride has been taken already
            skip, skip_norm = F.conv2d(skip, shortcut[0].weight), shortcut[1]
        normal, skip = join_and_normalize(
            block.conv2(hidden),
            block.bn3,
            net.bn2 if following is None else following.bn1,
            skip=skip,
            skip_norm=skip_norm,
            strided=following is not None and bool(_shortcut(following)),
        )
    return normal


def _shortcut(block: nn.Module) -> list[Any]:
    """The convolution and the norm on a block's skip path, if it has them."""
    return list(block.get_submodule("downsample").children())
