"""A loss that a training loop keeps for its log holds four bytes, and none of the buffers that made it."""

from functools import partial

import pytest
import torch

from fulgurite import CenterSGD, MarginSoftmaxLoss, functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def smooth_l1(x, labels, **options):
    return functional.smooth_l1_loss(x, torch.zeros_like(x), **options)


def margin_head(x, labels, optimizer, **options):
    head = MarginSoftmaxLoss.arcface(7, x.shape[1], **options).to(x.device)
    _owner = optimizer and optimizer(head, lr=0.1)
    return head(x, labels)


LOSSES = {
    "smooth L1": smooth_l1,
    "smooth L1 with another beta": partial(smooth_l1, beta=1 / 9),
    "L1": partial(smooth_l1, beta=0),
    "SVM": functional.svm_loss,
    "head": partial(margin_head, optimizer=None),
    "head with CenterSGD": partial(margin_head, optimizer=CenterSGD),
}


@pytest.mark.parametrize("backend", ["", "torch", "triton"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_scalar_holds_only_itself(monkeypatch, loss, reduction, backend):
    monkeypatch.setenv("FULGURITE_BACKEND", backend)
    x, labels = torch.randn(5, 9, device=DEVICE, requires_grad=True), torch.arange(5, device=DEVICE)
    assert loss(x, labels, reduction=reduction).detach().untyped_storage().nbytes() == 4
