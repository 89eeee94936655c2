"""The step that forms the gradient in the update's kernel, at the usual embedding size."""

import pytest
import torch

from fulgurite.kernels import margin_softmax as kernels
from fulgurite.ops.margin_softmax import chunk_loop
from fulgurite.ops.margin_softmax.low_rank_grad import PendingGradients

from ..support import needs_gpu, relative_error
from .twins import Twins

pytestmark = [
    pytest.mark.parametrize("device", ["triton"], indirect=True),
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="is for Hopper"
    ),
]
SETTINGS = {"width": 512, "changes": {"weight_decay": 1e-4, "lr": 1.0}}  # the gradient is most of the move


@pytest.fixture(autouse=True)
def _no_other_step(monkeypatch):
    monkeypatch.delattr(kernels.sgd, "step_rows")


def check(twins, samples):
    for _ in range(2):
        twins.loss(batch := twins.batch(samples), torch.bfloat16).backward()
        twins.twin_loss(batch).backward()
        twins.step()
    twins.assert_equal(2e-2)
    centers = twins.head.centers.detach()
    errors = (centers - twins.twin_centers).norm(dim=1) / (twins.twin_centers - twins.start).norm(dim=1)
    assert errors.max() < 0.1  # of each row, since the targets' rows outweigh all others
    cached = PendingGradients.of(twins.head.centers).cached_normalized()
    assert relative_error(cached[: len(centers)], torch.nn.functional.normalize(centers)) < 1e-3
    assert torch.equal(cached, chunk_loop.normalize_and_pad(centers, torch.float16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "samples", "head"), [(131, 67, {}), (2, 1, {}), (23, 5, {"sub_centers": 3, "scale": 70.0})]
)
def test_equals_torch(device, monkeypatch, classes, samples, head):
    monkeypatch.setattr(chunk_loop, "_CHUNK_BYTES", 1)
    check(Twins(device, classes=classes, **SETTINGS, **head), samples)


@pytest.mark.parametrize("sub_centers", [1, 2])
def test_the_embeddings_may_be_transposed(device, sub_centers):
    """Against the same rounding, since in 16 bits a near tie may go to another sub-centre than the twin's."""

    def centers_after(layout):
        torch.manual_seed(0)
        twins = Twins(device, classes=7, **SETTINGS, sub_centers=sub_centers)
        twins.body.register_forward_hook(lambda _, __, embeddings: layout(embeddings))
        twins.train(steps=1, autocast=torch.bfloat16)
        return twins.head.centers - twins.start

    assert relative_error(centers_after(lambda x: x.T.contiguous().T), centers_after(lambda x: x)) < 1e-3


@needs_gpu
@pytest.mark.parametrize("samples", [33, 512])
def test_full_sizes(device, samples):
    check(Twins(device, classes=140_001, **SETTINGS), samples)
