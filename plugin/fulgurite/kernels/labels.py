"""Helpers for kernels that read class labels."""

import triton
import triton.language as tl


@triton.jit
def assert_in_range(label, classes):
    """Compiles to nothing unless the kernel is launched with ``KEEP_ASSERTS``."""
    tl.device_assert(
        label < classes, "fulgurite: a label is not below the number of classes. Do they start at 1?"
    )


@triton.jit
def count_valid(labels, samples, SCAN: tl.constexpr):
    """Count the labels that are not negative, but give at least 1."""
    counts = tl.zeros((SCAN,), tl.int32)
    for start in range(0, samples, SCAN):
        rows = start + tl.arange(0, SCAN)
        counts += (tl.load(labels + rows, rows < samples, -1) >= 0).to(tl.int32)
    return tl.maximum(tl.sum(counts, 0), 1)
