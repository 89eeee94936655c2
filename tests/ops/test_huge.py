"""Tensors of more than 2^31 elements, where 32-bit offsets wrap."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fulgurite import Augment, functional

from ..support import relative_error

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_properties(0).total_memory < 40 * 2**30,
    reason="needs a GPU with 40 GiB",
)


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(2**15 + 3, 1, 256, 257), (1, 1, 46_400, 46_401)])
def test_augment(shape):
    images = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    params = Augment(flip=1).sample(images)
    params = replace(params, color=params.color + torch.tensor([0, 254, 0, 0], device="cuda"))
    output = functional.augment(images, params, dtype=torch.float16)
    assert_close(output[-1, :, -9:], images[-1, :, -9:].flip(2).half())


def test_combined_margin():
    cosine = torch.rand(2049, 2**20 + 1, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels = torch.full((2049,), 2**20, device="cuda")
    output = functional.combined_margin(cosine, labels, m2=0.5)
    (gradient,) = torch.autograd.grad(output, cosine, cosine.detach())
    tail = cosine[-2:].detach().requires_grad_()
    expected = functional.combined_margin(tail, labels[-2:], m2=0.5)
    assert torch.equal(output[-2:], expected)
    assert torch.equal(gradient[-2:], torch.autograd.grad(expected, tail, tail.detach())[0])


def test_margin_softmax_loss():
    """Both the centres and the stored terms are huge. Only the last samples get an upstream gradient."""
    classes = 2**22 + 77
    centers = torch.randn(classes, 512, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    embeddings = torch.randn(520, 512, device="cuda", requires_grad=True)
    labels = torch.arange(classes - 520, classes, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        losses = functional.margin_softmax_loss(embeddings, centers, labels, scale=30, reduction="none")[-2:]
    losses.sum().backward()

    tail = centers[-1000:].detach().float().requires_grad_()
    last = embeddings[-2:].detach().requires_grad_()
    unit = torch.nn.functional.normalize
    cosine = torch.cat(
        [unit(last) @ unit(rows.float()).T for rows in (*centers.detach()[:-1000].split(2**18), tail)], 1
    )
    expected = torch.nn.functional.cross_entropy(30 * cosine, labels[-2:], reduction="none")
    expected.sum().backward()
    assert relative_error(losses, expected) < 1e-3
    assert relative_error(embeddings.grad[-2:], last.grad) < 2e-2
    assert relative_error(centers.grad[-1000:-2], tail.grad[:-2]) < 2e-2
    assert relative_error(centers.grad[-2:], tail.grad[-2:]) < 2e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_svm_and_smooth_l1(dtype):
    x = torch.full((2049, 2**20 + 1), -1.0, dtype=dtype, device="cuda")
    x[-1, -1] = 2
    labels = torch.full((2049,), -1, device="cuda")
    for loss, value, slope in (
        (lambda: functional.svm_loss(x, labels, negative_label="background", reduction="sum"), 9, 12),
        (lambda: functional.smooth_l1_loss(x, torch.full_like(x, -1), reduction="sum"), 2.5, 2),
    ):
        x.requires_grad_()
        result = loss()
        (gradient,) = torch.autograd.grad(2 * result, x)
        assert (result.item(), gradient[-1, -1].item(), gradient[-1, -2].item()) == (value, slope, 0)


def test_cscm_weights():
    maps = torch.zeros(2, 1025, 1024, 1025, dtype=torch.float16, device="cuda")
    maps[-1, -1, 300:600, 200:900] = 1
    labels = torch.zeros(2, 1025, device="cuda")
    labels[-1, -1] = 1
    rois = torch.tensor(
        [[1.0, 200, 300, 899, 599], [1, 400, 400, 500, 500], [1, 0, 0, 150, 700]], device="cuda"
    )
    alone = functional.cscm_weights(maps[1:, -1:], labels[1:, -1:], labels[1:, -1:], rois * (rois != 1))[0]
    assert alone[:2, 0].tolist() == [1, -1]
    assert torch.equal(functional.cscm_weights(maps, labels, labels, rois)[0][:, -1:], alone)
