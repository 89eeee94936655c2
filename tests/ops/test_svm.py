from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite.functional import svm_loss

from ..support import FLOATS, TOLERANCE, golden_cases, needs_gpu, on, relative_error


def reference(scores, labels, margin, coefficient, squared, negative_label, reduction):
    losses, kept = [], 0
    for row, label in zip(scores, labels.tolist(), strict=True):
        sign = torch.tensor([1.0 if column == label else -1.0 for column in range(len(row))])
        counts = label >= 0 or negative_label == "background"
        losses.append(counts * coefficient * ((margin - sign * row).relu() ** (1 + squared)).sum())
        kept += counts
    losses = torch.stack(losses)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(kept, 1)}[reduction]


@golden_cases("svm")
def test_matches_the_original_kernel(case, device):
    case = on(device, case)
    options = {name: case[name] for name in ("margin", "coefficient", "squared")}
    svm_loss(case["scores"].requires_grad_(), case["labels"], reduction="sum", **options).backward()
    assert_close(case["scores"].grad, case["gradient_of_sum"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    shape=st.sampled_from([(1, 1), (3, 7), (131, 10), (5, 1000), (3, 2051)]),
    dtype=st.sampled_from(FLOATS),
    options=st.fixed_dictionaries(
        {
            "margin": st.sampled_from([0, 0.5, 1]),
            "coefficient": st.sampled_from([0.3, 1]),
            "squared": st.booleans(),
            "negative_label": st.sampled_from(["ignore", "background"]),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
        }
    ),
    factor=st.sampled_from([1, -2.5]),
)
def test_matches_the_formula(device, shape, dtype, options, factor):
    torch.manual_seed(shape[1])
    scores, labels = torch.randn(shape).to(device, dtype).requires_grad_(), torch.randint(shape[1], shape[:1])
    labels[1::3] = -1
    exact = scores.detach().double().cpu().requires_grad_()
    loss, expected = svm_loss(scores, labels.to(device), **options), reference(exact, labels, **options)
    upstream = factor * torch.linspace(1, 2, loss.numel()).view(loss.shape)
    loss.backward(upstream.to(device))
    expected.backward(upstream.double())
    assert loss.dtype == torch.float32
    assert relative_error(loss, expected) < 1e-5
    assert relative_error(scores.grad, exact.grad) < TOLERANCE[dtype]


@pytest.mark.parametrize("squared", [False, True])
def test_gradcheck(device, squared):
    scores, labels = (
        torch.randn(4, 5).double().to(device).requires_grad_(),
        torch.tensor([0, -1, 4, 2]).to(device),
    )
    assert torch.autograd.gradcheck(partial(svm_loss, labels=labels, squared=squared), scores)


def test_the_gradient_on_the_hinge_is_zero(device):
    scores = torch.tensor([[1.0, -1.0, 0.0]], device=device, requires_grad=True)
    svm_loss(scores, torch.tensor([0], device=device), squared=False).backward()
    assert scores.grad.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("squared", [False, True])
def test_a_nan_shows_unless_its_row_is_ignored(device, squared):
    scores = torch.tensor([[0.0, torch.nan]], device=device, requires_grad=True)
    assert svm_loss(scores, torch.tensor([0], device=device), squared=squared).isnan()
    loss = svm_loss(scores, torch.tensor([-1], device=device), squared=squared)
    assert loss == 0 and not torch.autograd.grad(loss, scores)[0].any()


def test_a_loss_scale_reaches_tiny_float16_gradients(device):
    scores = torch.zeros(3, 2, dtype=torch.float16, device=device, requires_grad=True)
    (2**16 * svm_loss(scores, torch.zeros(3, dtype=torch.int64, device=device), coefficient=3e-9)).backward()
    assert scores.grad[0, 1].item() == pytest.approx(2**16 * 2e-9, rel=2e-3)


@needs_gpu
def test_a_sum_of_10_to_the_8_stays_accurate(device):
    scores, labels = torch.zeros(4001, 25_013, device=device) + 0.1, torch.full((4001,), -1, device=device)
    assert svm_loss(scores, labels, negative_label="background").item() == pytest.approx(
        1.21 * 25_013, rel=2e-6
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"scores": torch.zeros(3)}, r"scores must have shape \[B, C\]"),
        ({"labels": torch.tensor([0, 3])}, "labels go up to 3"),
        ({"labels": torch.zeros(2, dtype=torch.int64, device="meta")}, "one device"),
        ({"margin": -1}, "margin must be at least 0"),
        ({"coefficient": float("inf")}, "coefficient must be finite"),
        ({"squared": 2}, "squared must be True or False"),
        ({"negative_label": "skip"}, "negative_label must be one of ignore, background"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        svm_loss(**{"scores": torch.zeros(2, 3), "labels": torch.tensor([0, 1])} | change)
