"""Triton's launcher for a compiled kernel, which is no part of its public interface."""

from collections.abc import Callable
from typing import Any

import triton


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], Callable[[int], int], tuple[Any, ...]]:
    """Take apart what ``kernel[grid](...)`` returns, to run it again as ``torch.compile``'s own code does.

    Returns:
        ``run``, ``current_stream`` and ``fixed``, for ``run(*grid, current_stream(device), *fixed, *args)``.
        The grid has three sides, and a tensor is given by its address. A wrapper would slow every launch.
    """
    no_hooks = None, None, None
    fixed = compiled.function, compiled.packed_metadata, *no_hooks
    return compiled.run, triton.runtime.driver.active.get_current_stream, fixed
