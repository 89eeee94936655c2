"""Train a backbone under ``torch.compile``, which fuses its normalisations, activations and sums."""

import logging
import os
import shutil

import torch
from torch import nn

from fulgurite._compat.torch import configure_dynamo
from fulgurite.models import IResNet
from fulgurite.ops.toolchain import why_triton_cannot_build

log = logging.getLogger(__name__)

_OLDEST_GPU = 7  # Volta: Inductor refuses earlier ones
_RECOMPILE_LIMIT = 32  # IResNet's blocks have 8 shapes, which is just torch's limit


def can_compile(device: torch.device, *, asked: bool) -> bool:
    """Whether ``torch.compile`` works here. If ``compile=true`` ``asked`` for it in vain, say why.

    Otherwise the ops have said already what this machine lacks. On ROCm it has to be asked for.
    """
    reason = None
    if device.type == "cuda":
        reason = why_triton_cannot_build(device, _OLDEST_GPU)
    elif device.type == "cpu":
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        if not any(map(shutil.which, compilers)):
            reason = "there is no C++ compiler (install g++, or name one in CXX)"
    if reason and asked:
        log.warning("compile=true has no effect, because %s.", reason)
    return reason is None and (asked or not torch.version.hip)


def compile_for_training(backbone: nn.Module) -> None:
    """Compile in place, keeping the state dict's keys. Evaluation, whose batches vary, stays eager.

    An IResNet goes block by block: blocks of one shape share their code, so depth adds no compile time.
    """
    regions = [(backbone, "forward")]
    if by_block := isinstance(backbone, IResNet):
        regions = [(backbone, "stem"), *((block, "forward") for block in backbone.blocks())]
    # DDP would cut the blocks, which overlap with its sums already.
    configure_dynamo(min_recompile_limit=_RECOMPILE_LIMIT, split_for_ddp=not by_block)
    for module, name in regions:
        _compile_method(module, name)


def _compile_method(module: nn.Module, name: str) -> None:
    eager = getattr(module, name)
    compiled = torch.compile(eager, dynamic=False)
    setattr(module, name, lambda x: compiled(x) if module.training else eager(x))
