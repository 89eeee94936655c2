"""Products in bfloat16, which Triton's interpreter gets wrong. There they are float32."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(left, right, accumulator):
    dtype = tl.float32 if INTERPRETED else tl.bfloat16
    return tl.dot(left.to(dtype), right.to(dtype), accumulator)
