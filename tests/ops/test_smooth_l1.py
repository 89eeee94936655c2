from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite.functional import smooth_l1_loss

from ..support import FLOATS, TOLERANCE, golden_cases, needs_gpu, on, relative_error


@golden_cases("smooth_l1")
def test_matches_the_original_kernel(case, device):
    case = on(device, case)
    loss = smooth_l1_loss(case["input"].requires_grad_(), case["target"])
    assert loss.item() == pytest.approx(case["output"], rel=1e-6)
    assert_close(torch.autograd.grad(loss, case["input"])[0], case["gradient"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    shape=st.sampled_from([(), (7,), (3, 1, 5), (5, 3, 4), (2, 3, 401)]),
    dtype=st.sampled_from(FLOATS),
    beta=st.sampled_from([0, 1 / 9, 1, 3]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    weighted_axes=st.none() | st.lists(st.booleans(), max_size=3),
    factor=st.sampled_from([1, -2.5]),
)
def test_matches_the_formula(device, shape, dtype, beta, reduction, weighted_axes, factor):
    torch.manual_seed(len(shape))
    pair = [torch.randn(shape).to(device, dtype).requires_grad_() for _ in range(2)]
    exact = [x.detach().double().requires_grad_() for x in pair]
    error, weight = (exact[0] - exact[1]).abs(), None
    expected = torch.where(error < beta, error**2 / (2 * beta or 1), error - beta / 2)
    if weighted_axes is not None:
        sides = [side if own else 1 for side, own in zip(shape[::-1], weighted_axes, strict=False)]
        weight = torch.rand(sides[::-1]).to(device)
        expected = expected * weight
    expected = {"none": expected, "sum": expected.sum(), "mean": expected.mean()}[reduction]

    loss = smooth_l1_loss(*pair, beta=beta, weight=weight, reduction=reduction)
    upstream = factor * torch.linspace(1, 2, loss.numel(), device=device).view(loss.shape)
    loss.backward(upstream)
    expected.backward(upstream.double())
    assert loss.dtype == torch.float32
    assert relative_error(loss, expected) < 1e-5
    assert max(relative_error(x.grad, y.grad) for x, y in zip(pair, exact, strict=True)) < TOLERANCE[dtype]


@pytest.mark.parametrize("beta", [0, 1])
def test_equals_torch_at_the_corners(device, beta):
    input = torch.tensor([0, 1, -1, torch.inf], device=device, requires_grad=True)
    ours, theirs = (
        f(input, torch.zeros_like(input), beta=beta, reduction="none")
        for f in (smooth_l1_loss, F.smooth_l1_loss)
    )
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), input), torch.autograd.grad(theirs.sum(), input))


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "is_torchs"),
    [
        ((3, 4), torch.float32, {}, True),
        ((3, 4), torch.float32, {"beta": 2, "reduction": "none"}, True),
        ((3, 4), torch.float32, {"beta": 0}, False),
        ((3, 4), torch.float32, {"weight": torch.tensor(2.0)}, False),
        ((3, 4), torch.float16, {}, False),
        ((0, 4), torch.float32, {}, False),
    ],
)
def test_small_plain_calls_are_left_to_torch(monkeypatch, shape, dtype, options, is_torchs):
    pair = [torch.randn(shape).to(dtype).requires_grad_(), torch.randn(shape).to(dtype)]
    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    expected = smooth_l1_loss(*pair, **options)
    monkeypatch.delenv("FULGURITE_BACKEND")
    loss = smooth_l1_loss(*pair, **options)
    assert_close(loss, expected)
    assert loss.grad_fn.name().startswith(("SmoothL1Loss", "HuberLoss")) == is_torchs


@pytest.mark.parametrize("beta", [1, 0.3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_small_calls_agree_with_the_plain_path_on_values_that_are_not_finite(monkeypatch, beta, reduction):
    values = [0, beta, -beta, 1e-30, 3e38, torch.inf, -torch.inf, torch.nan] * 5
    input = torch.tensor(values, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    results = []
    for backend in ("", "torch"):
        monkeypatch.setenv("FULGURITE_BACKEND", backend)
        loss = smooth_l1_loss(input, torch.zeros_like(input), beta=beta, reduction=reduction)
        results.append((loss, torch.autograd.grad(loss.sum(), input)))
    assert_close(*results, equal_nan=True)


def test_gradcheck(device):
    pair = [torch.randn(3, 4).double().to(device).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(
        partial(smooth_l1_loss, beta=0.7, weight=torch.rand(3, 1).to(device)), pair
    )


def test_dimensions_of_size_one_never_broadcast(device):
    input, target = torch.randn(5, 1, device=device), torch.randn(5, device=device, requires_grad=True)
    losses = smooth_l1_loss(input, target, reduction="none")
    assert_close(losses, F.smooth_l1_loss(input, target[:, None], reduction="none"))
    assert torch.autograd.grad(losses.sum(), target)[0].shape == (5,)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize(("dtype", "mask"), [(torch.float32, False), (torch.float16, True)])
def test_weight_zero_leaves_out_what_is_not_finite(device, dtype, mask, beta, reduction):
    clean = torch.randn(2, 3, 4).to(device, dtype)
    broken, inf, nan = clean.clone(), torch.inf, torch.nan
    broken[:, 1] = torch.tensor([[0, inf, inf, nan], [-inf, 0, inf, nan]])
    weight = torch.tensor([[1.5], [0], [0.5]], device=device)

    def both_ways(pair, weight):
        loss = smooth_l1_loss(*pair.requires_grad_(), beta=beta, weight=weight, reduction=reduction)
        return loss, torch.autograd.grad(loss.sum(), pair)[0]

    weight = weight.bool() if mask else weight
    assert_close(both_ways(broken, weight), both_ways(clean, weight), rtol=0, atol=0)
    assert both_ways(broken, torch.ones_like(weight))[0].isnan().any()


def test_a_mask_is_a_weight(device):
    input, mask = torch.randn(5, 4, device=device), torch.tensor([1, 0, 0, 1, 1], device=device).bool()
    expected = F.smooth_l1_loss(input[mask], input[mask] * 0, reduction="sum")
    assert_close(smooth_l1_loss(input, input * 0, weight=mask[:, None], reduction="sum"), expected)


def test_under_autocast_the_target_keeps_its_precision(device):
    input = torch.tensor([1200.0], dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.tensor([1200.3], device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        smooth_l1_loss(input, target).backward()
    assert target.grad.item() == pytest.approx(0.3, abs=1e-4)
    assert input.grad.item() == pytest.approx(-0.3, abs=2e-3)


@pytest.mark.parametrize("beta", [0, 1])
def test_a_nan_shows(device, beta):
    input = torch.tensor([0, torch.nan, 5], device=device)
    assert smooth_l1_loss(input, torch.ones_like(input), beta=beta).isnan()


def test_a_loss_scale_reaches_tiny_float16_gradients(device):
    input = torch.ones(2, dtype=torch.float16, device=device, requires_grad=True)
    (2**16 * smooth_l1_loss(input, input.detach() * 0, weight=torch.full((), 4e-9, device=device))).backward()
    assert input.grad[0].item() == pytest.approx(2**16 * 2e-9, rel=2e-3)


@needs_gpu
def test_a_sum_of_10_to_the_8_stays_accurate(device):
    input = torch.full((10**8 + 7,), 0.1, device=device)
    assert smooth_l1_loss(input, input * 0).item() == pytest.approx(0.005, rel=2e-6)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target": torch.zeros(3, 2)}, r"got \[2, 3\] and \[3, 2\]"),
        ({"target": torch.zeros(3)}, "never broadcast"),
        ({"target": torch.zeros(2, 3, dtype=torch.int64)}, "target must be floating point"),
        ({"target": torch.zeros(2, 3).double()}, "torch.float32 and torch.float64"),
        ({"target": torch.zeros(2, 3, device="meta")}, "one device"),
        ({"weight": torch.ones(2)}, r"weight of shape \[2\] does not broadcast"),
        ({"weight": torch.ones(4, 2, 3)}, "does not broadcast"),
        ({"beta": -1}, "beta must be at least 0"),
        ({"reduction": "max"}, "reduction must be one of"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        smooth_l1_loss(**{"input": torch.zeros(2, 3), "target": torch.zeros(2, 3)} | change)
