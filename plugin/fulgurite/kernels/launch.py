"""Launch a kernel with little work on the host.

On every call Triton works out which compiled variant fits the arguments, and that takes longer than
most of these kernels run. The variant depends only on the scalars, the dtypes and the alignment, so
a call that repeats those goes straight to it.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

# Triton drops asserts unless debugging, which would also add checks on all integer arithmetic.
KEEP_ASSERTS = {"debug": True, "sanitize_overflow": False}

_MOST_REMEMBERED = 4096
_runners: dict[tuple[Any, ...], Callable[..., None]] = {}


def launch(
    kernel: Any, programs: int, tensors: tuple[Tensor | None, ...], scalars: tuple[Any, ...], **options: Any
) -> None:
    """Run ``kernel(*tensors, *scalars)`` in a row of ``programs``, on the device of the first tensor."""
    assert tensors[0] is not None
    device = tensors[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, tensors, scalars, **options)
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    key = (
        id(kernel),
        device,
        programs,
        scalars,
        *options.values(),
        *[None if tensor is None else tensor.dtype for tensor in tensors],
        *[(address or 0) % 16 for address in addresses],
    )
    if runner := _runners.get(key):
        return runner(*addresses, *scalars, stream=triton.runtime.driver.active.get_current_stream(device))
    compiled = kernel[(programs,)](*tensors, *scalars, **options)
    if device >= 0 and compiled is not None:  # the interpreter compiles nothing
        if len(_runners) >= _MOST_REMEMBERED:
            _runners.clear()
        _runners[key] = compiled[programs, 1, 1]
    return None
