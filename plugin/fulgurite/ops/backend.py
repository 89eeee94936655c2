"""Choose between an op's two paths, and keep kernel launches opaque to ``torch.compile``."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .toolchain import HAS_TRITON, why_triton_cannot_build

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

_MIN_CAPABILITY = 8  # Ampere: the first with bf16 arithmetic


@functools.cache
def _say_once(reason: str) -> None:
    warnings.warn(
        f"Fulgurite takes its plain torch path, which is slower, because {reason}. "
        "FULGURITE_BACKEND=torch does so without this message.",
        stacklevel=1,
    )


@functools.cache
def _check_gpu(gpu: torch.device) -> bool:
    reason = (
        "its kernels do not support ROCm"
        if torch.version.hip
        else why_triton_cannot_build(gpu, _MIN_CAPABILITY)
    )
    if reason:
        _say_once(reason)
    return reason is None


@torch.compiler.assume_constant_result
def _runs_kernels(gpu: torch.device) -> bool:
    """``torch.compile`` calls this as it is. It would trace into a cached function."""
    return _check_gpu(gpu)


def chosen_backend() -> str:
    return os.environ.get("FULGURITE_BACKEND", "")


def is_recorded(tensor: Tensor) -> bool:
    """Whether work on it goes into a compiled or captured graph, which must not hold cached tensors."""
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def use_triton(first: Tensor, *others: Tensor) -> bool:
    """Say whether these tensors take the Triton path. Float64 never does."""
    choice = chosen_backend()
    if choice not in ("", "torch", "triton"):
        raise ValueError(f"FULGURITE_BACKEND is {choice!r}. Set it to 'torch' or 'triton', or unset it.")
    if choice == "torch" or working_dtype(first, *others) == torch.float64:
        return False
    if choice == "":
        return first.is_cuda and _runs_kernels(first.device)
    if not HAS_TRITON:
        raise RuntimeError("FULGURITE_BACKEND is 'triton', but Triton is not installed.")
    if not first.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            f"FULGURITE_BACKEND is 'triton', but the input is on {first.device}. "
            "Move it to a GPU, or set TRITON_INTERPRET=1 before Python starts."
        )
    return True


def use_triton_eagerly(first: Tensor) -> bool:
    """The same, for a kernel that only saves launches. ``torch.compile`` fuses the plain path itself."""
    return not torch.compiler.is_compiling() and use_triton(first)


def launcher(name: str, fake: Callable[..., Any]) -> Callable[[Launcher], Launcher]:
    """Mark a function that launches kernels.

    While compiling, the call becomes the custom op ``fulgurite::<name>``. Otherwise it stays a plain
    call, since the dispatcher costs more than a small kernel does.

    Args:
        name: Name of the custom op.
        fake: Takes the same arguments and returns empty tensors like the results.
    """

    def decorate(function: Launcher) -> Launcher:
        op = torch.library.custom_op(f"fulgurite::{name}", function, mutates_args=())
        op.register_fake(fake)

        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else function(*args)

        return cast(Launcher, call)

    return decorate


def refuse_second_derivative() -> None:
    """Call this first in a fused backward pass, whose result autograd would take for a constant."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "Fulgurite's fused kernels have no second derivative. For create_graph=True, "
            "set FULGURITE_BACKEND=torch."
        )


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Give the dtype of the plain path's arithmetic: float32, unless an input is float64."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32
