"""Private names of torch."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of these would run a forward or backward hook, its own or a global one."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or any(
            m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
            for m in modules
        )
    )


def foreach_clone(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy floating-point tensors in a few launches."""
    return torch._foreach_mul(tuple(tensors), 1)


def configure_dynamo(*, min_recompile_limit: int, split_for_ddp: bool) -> None:
    """Let ``torch.compile`` keep so many variants of a function, and say whether DDP may cut its graphs."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, min_recompile_limit)
    if not split_for_ddp:
        config.optimize_ddp = False
