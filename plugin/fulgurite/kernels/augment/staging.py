"""Hold a whole small image of bytes in shared memory, which Triton has no words for.

The cache serves a warp's read one line at a time, and under rotation its pixels lie on about four. Shared
memory serves them at once. An address there is an int32, which moves by the strides as a pointer does.
"""

import triton
import triton.language as tl

from ..tiling import round_up

ALIGNMENT, MAX_BYTES = 16, 40 * 1024  # of an image. Five of the largest fit one of Hopper's multiprocessors
_SIZE_STEP = 8 * 1024  # each size is a compilation
_CHUNK, _CHUNKS = tl.constexpr(ALIGNMENT), tl.constexpr(256)


def declaration(size: int) -> str:
    """Give the PTX that reserves room for so many bytes, for :func:`start_copy`."""
    return f"{{ .shared .align {ALIGNMENT} .b8 staged[{round_up(size, _SIZE_STEP)}]; mov.u32 $0, staged; }}"


@triton.jit
def start_copy(image, size, DECLARATION: tl.constexpr):
    """Give the address that the ``size`` bytes at ``image`` will have after :func:`finish_copy`."""
    staged = tl.inline_asm_elementwise(DECLARATION, "=r,r", [size], tl.int32, False, 1)
    for start in range(0, size, _CHUNKS * _CHUNK):
        at = start + tl.arange(0, _CHUNKS) * _CHUNK
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.lt.s32 p, $3, 0; @p cp.async.cg.shared.global [$1], [$2], 16; }",
            "=r,r,l,r",
            [staged + at, image + at, at - size],
            tl.int32,
            False,
            1,
        )
    return staged


@triton.jit
def finish_copy(staged):
    tl.inline_asm_elementwise("cp.async.wait_all;", "=r,r", [staged], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def read_byte(address):
    return tl.inline_asm_elementwise("ld.shared.u8 $0, [$1];", "=r,r", [address], tl.uint32, False, 1)
