"""The fused stem against torch's own modules in float64."""

import copy

import pytest
import torch
from torch import nn

from fulgurite.ops.resnet.stem import stem

from ..support import needs_gpu, relative_error, scattered
from .test_batch_norm import DEVICE, TOLERANCE, Layers, results


class Stem(Layers):
    def __init__(self, dtype):
        super().__init__("stem", 64)
        self.conv, self.dtype = nn.Conv2d(3, 64, 3, padding=1, bias=False), dtype
        self.conv.weight.data = self.conv.weight.data.to(dtype).float()

    def fused(self, images):
        with torch.autocast(DEVICE, self.dtype):
            return stem(images.detach(), self.conv, self.norm, self.prelu, self.next_norm)

    def plain(self, images):
        return super().plain(self.conv(images.detach()), None)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(3, 3, 9, 19), (2, 3, 8, 16), (9, 3, 1, 2), pytest.param((37, 3, 112, 97), marks=needs_gpu)],
    ids=str,
)
def test_results_gradients_and_statistics_are_torchs(shape, dtype):
    layers, images = Stem(dtype).to(DEVICE), torch.rand(shape, device=DEVICE).to(dtype).float()
    wanted = results(copy.deepcopy(layers).double(), "plain", [images.double()])
    again, found = (
        results(copy.deepcopy(layers), "fused", [images]),
        results(layers, "fused", [scattered(images)]),
    )
    assert found.keys() == wanted.keys() and found["output 0"].dtype == dtype
    for name, value in wanted.items():
        assert relative_error(found[name], value) < 2 * TOLERANCE[dtype], name
    torch.testing.assert_close(found, again, rtol=0, atol=0)
