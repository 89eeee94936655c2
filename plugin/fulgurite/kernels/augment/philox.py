"""The very numbers of ``torch.randn`` on a GPU, inside a kernel, which saves the launch that draws them.

torch gives each element a thread, as long as the GPU holds that many at once. The thread takes the first
normal of cuRAND's Philox subsequence of its index, at the generator's offset.
"""

import functools

import torch
import triton
import triton.language as tl

_TORCH_BLOCK, _OFFSET_STEP = 256, 4  # threads of a block, and the 32-bit words that a thread may use
_UNIT, _TURN = tl.constexpr(2.0**-32), tl.constexpr(6.2831854820251465 * 2.0**-32)


@triton.jit
def torch_normal(seed, offset, index):
    """Box and Muller's transform, with cuRAND's roundings. ``seed`` and ``offset`` are uint64."""
    zeros = tl.zeros(index.shape, tl.uint32)
    low, high = zeros + (offset >> 2).to(tl.uint32), zeros + (offset >> 34).to(tl.uint32)
    first, second, _, _ = tl.philox(seed, low, high, index.to(tl.uint32), zeros)
    radius = tl.sqrt_rn(-2.0 * tl.log(_uniform(first, _UNIT)))
    angle = _uniform(second, _TURN)
    return radius * tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=r,r", [angle], tl.float32, True, 1)


@triton.jit
def _uniform(bits, STEP: tl.constexpr):
    step = tl.full(bits.shape, STEP, tl.float32)
    return tl.fma(bits.to(tl.float32), step, step * 0.5)


@functools.cache
def most_normals(device: torch.device) -> int:
    """Give the size of the largest ``torch.randn`` that :func:`torch_normal` can stand in for."""
    if device.type != "cuda":
        return 0
    gpu = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // _TORCH_BLOCK) * _TORCH_BLOCK


def take_state(generator: torch.Generator) -> tuple[int, int]:
    """Give a CUDA generator's seed and offset, and move it on as such a ``torch.randn`` would."""
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return generator.initial_seed(), offset
