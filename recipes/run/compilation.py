"""Train a backbone under ``torch.compile``, which fuses its normalisations, activations and sums."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..backbones.iresnet import IResNet

_MOST_VARIANTS = 32  # IResNet's blocks have 8 shapes, which is just torch's limit


def compile_for_training(backbone: nn.Module) -> None:
    """Compile in place, keeping the state dict's keys. Evaluation, whose batches vary, stays eager.

    An IResNet goes block by block: blocks of one shape share their code, so depth adds no compile time.
    """
    regions = [(backbone, "forward")]
    if isinstance(backbone, IResNet):
        regions = [(backbone, "stem"), *((block, "forward") for block in backbone.blocks())]
        torch._dynamo.config.optimize_ddp = False  # it would cut the blocks, which already overlap with DDP
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
    for module, name in regions:
        setattr(module, name, _compiled_while_training(module, getattr(module, name)))


def _compiled_while_training(
    module: nn.Module, eager: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    compiled = torch.compile(eager, dynamic=False)
    return lambda x: compiled(x) if module.training else eager(x)
