"""The losses add their programs' sums in the same launch, unless those are many."""

import pytest
import torch
from torch.testing import assert_close

from fulgurite.functional import smooth_l1_loss, svm_loss
from fulgurite.kernels import svm, totals

from ..support import needs_gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSSES = {
    "svm": lambda x: svm_loss(x, torch.arange(len(x), device=DEVICE) % 5 - 1),
    "smooth_l1": lambda x: smooth_l1_loss(x, torch.zeros_like(x)),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@pytest.fixture(autouse=True)
def _fused(monkeypatch):
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")


@each_loss
def test_a_call_leaves_nothing_to_the_next(loss):
    inputs = [torch.randn(rows, 1000, device=DEVICE) for rows in (9, 3, 6)]
    loss(torch.full((12, 1000), torch.nan, device=DEVICE))
    assert_close([loss(x) for x in inputs], [loss(x.double()).float() for x in inputs])


@each_loss
def test_the_way_of_large_inputs(loss, monkeypatch):
    monkeypatch.setattr(totals, "MAX_PROGRAMS", 2)
    monkeypatch.setattr(svm, "MAX_SCANNED", 2)
    x = torch.randn(9, 1000, device=DEVICE, requires_grad=True)
    fused, exact = loss(x), loss(x.double()).float()
    assert_close((fused, torch.autograd.grad(fused, x)), (exact, torch.autograd.grad(exact, x)))


@needs_gpu
@each_loss
@pytest.mark.parametrize("rows", [256, 5000])
def test_the_bits_repeat_on_streams_that_overlap(loss, rows):
    inputs, streams = torch.randn(3, rows, 1000, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    expected = torch.stack([loss(x) for x in inputs])
    assert_close(expected, torch.stack([loss(x.double()).float() for x in inputs]))
    torch.cuda.synchronize()
    results = []
    for turn in range(300):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(loss(inputs[turn % 3]))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results), expected.repeat(100))
