"""Launch a kernel with little work on the host.

On every call Triton works out which compiled variant fits the arguments, and that takes longer than
most of these kernels run. The variant depends only on the scalars, the dtypes and the alignment, so
a call that repeats those goes straight to it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat.triton import direct_launcher

# Triton drops asserts unless debugging, which would also add checks on all integer arithmetic.
KEEP_ASSERTS: dict[str, Any] = {"debug": True, "sanitize_overflow": False}

_MAX_CACHED = 4096
_variants: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Tensor | None, ...],
    scalars: tuple[Any, ...],
    floats: tuple[float, ...] = (),
    **options: Any,
) -> None:
    """Run ``kernel(*tensors, *floats, *scalars)`` in a row of ``programs``, on the first tensor's device.

    No variant depends on ``floats``, so those may change with every call, as a learning rate does.
    """
    assert tensors[0] is not None
    device = tensors[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, tensors, scalars, floats, **options)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    key = (id(kernel), device, scalars, *options.values(), *dtypes, *[address & 15 for address in addresses])
    if known := _variants.get(key):
        run, current_stream, fixed = known
        run(programs, 1, 1, current_stream(device), *fixed, *addresses, *floats, *scalars)
        return None
    variant = kernel[(programs,)](*tensors, *floats, *scalars, **options)
    if device >= 0 and variant is not None:  # the interpreter compiles nothing
        if len(_variants) >= _MAX_CACHED:
            _variants.clear()
        _variants[key] = direct_launcher(variant)
    return None


class RepeatedLaunch:
    """A :func:`launch` whose caller keeps the dtypes and the device the same, so that it needs no search."""

    def __init__(self, kernel: Any, programs: int, scalars: tuple[Any, ...], **options: Any) -> None:
        self._kernel, self._programs, self._scalars, self._options = kernel, programs, scalars, options
        self._aligned_variant: Any = None

    def __call__(self, tensors: tuple[Tensor | None, ...], floats: tuple[float, ...] = ()) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if device < 0 or math.gcd(16, *addresses) < 16 or device != torch.cuda.current_device():
            launch(self._kernel, self._programs, tensors, self._scalars, floats, **self._options)
        elif self._aligned_variant:
            run, current_stream, fixed = self._aligned_variant
            run(self._programs, 1, 1, current_stream(device), *fixed, *addresses, *floats, *self._scalars)
        else:
            variant = self._kernel[(self._programs,)](*tensors, *floats, *self._scalars, **self._options)
            self._aligned_variant = None if variant is None else direct_launcher(variant)
