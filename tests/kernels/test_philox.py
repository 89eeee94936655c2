import pytest
import torch
import triton
import triton.language as tl

from fulgurite.kernels.augment.philox import most_normals, take_state, torch_normal

from ..support import needs_gpu


@triton.jit(do_not_specialize=["seed", "offset"])
def fill(output, seed: tl.uint64, offset: tl.uint64, count):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(output + index, torch_normal(seed, offset, index), index < count)


@needs_gpu
@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (1, 16), (2**64 - 3, 2**35 + 4)])
def test_the_normals_and_the_generators_step_are_torchs(seed, offset):
    ours, theirs = (torch.Generator("cuda").manual_seed(seed) for _ in range(2))
    ours.set_offset(offset), theirs.set_offset(offset)
    for count in (18, 512 * 18, most_normals(torch.device("cuda", 0))):
        normals = torch.empty(count, device="cuda")
        fill[(triton.cdiv(count, 128),)](normals, *take_state(ours), count)
        assert torch.equal(normals, torch.randn(count, device="cuda", generator=theirs))
        assert ours.get_offset() == theirs.get_offset()
