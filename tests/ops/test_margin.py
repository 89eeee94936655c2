import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite.functional import combined_margin

from ..support import FLOATS, TOLERANCE, golden_cases, on, relative_error
from . import references


def reference(cosine, labels, upstream, **margins):
    output, gradient = cosine.detach().double().cpu(), upstream.double().cpu()
    for row, label in enumerate(labels.tolist()):
        if label >= 0:
            output[row, label], slope = references.margin(output[row, label].item(), **margins)
            gradient[row, label] *= slope
    return output, gradient


@golden_cases("margin")
def test_matches_the_original_kernel(case, device):
    case = on(device, case)
    cosine = case["cosine"].requires_grad_()
    output = combined_margin(cosine, case["labels"], m1=case["m1"], m2=case["m2"], m3=case["m3"])
    assert_close(output, case["output"], atol=2e-6, rtol=1e-5)
    assert_close(
        torch.autograd.grad(output, cosine, case["upstream"])[0], case["gradient"], atol=5e-5, rtol=1e-4
    )


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    classes=st.sampled_from([1, 7, 1024, 1031]),
    dtype=st.sampled_from(FLOATS),
    margins=st.fixed_dictionaries(
        {
            "m1": st.floats(0.8, 1.4),
            "m2": st.floats(-0.4, 0.6),
            "m3": st.floats(-0.2, 0.5),
            "slope": st.sampled_from(["clamped", "unit"]),
        }
    ),
)
def test_matches_the_formula(device, classes, dtype, margins):
    torch.manual_seed(classes)
    cosine, upstream = (torch.rand(2, 5, classes) * 2 - 1).to(device, dtype)
    labels = torch.tensor([0, classes - 1, -1, classes // 2, -100], device=device)
    output = combined_margin(cosine.requires_grad_(), labels, **margins)
    expected, expected_gradient = reference(cosine, labels, upstream, **margins)
    assert output.dtype == dtype
    assert relative_error(output, expected) < TOLERANCE[dtype]
    assert (
        relative_error(torch.autograd.grad(output, cosine, upstream)[0], expected_gradient) < TOLERANCE[dtype]
    )
    assert (output != cosine).sum(1).le(labels >= 0).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_cosines_of_one_stay_finite(device, dtype):
    cosine = torch.tensor([[1.0], [-1.0], [1.01]], dtype=dtype, device=device, requires_grad=True)
    output = combined_margin(cosine, torch.zeros(3, dtype=torch.int32, device=device), m2=0.5)
    output.sum().backward()
    assert output.flatten().tolist() == pytest.approx([0.8707, -1, 0.8707], abs=5e-3)
    assert cosine.grad.flatten().tolist() == pytest.approx([2, 0.007, 2], abs=1e-3)


def test_a_margin_that_cannot_learn_warns():
    with pytest.warns(UserWarning, match="SphereFace is m1=1.35"):
        combined_margin(torch.zeros(1, 2), torch.tensor([0]), m1=4)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"labels": torch.tensor([1, 3])},
            ValueError,
            r"go up to 3, .* 3 classes \(0 to 2\). Do they start at 1",
        ),
        ({"labels": torch.tensor([0.0, 1.0])}, TypeError, "labels must be integer"),
        ({"labels": torch.tensor([[0], [1]])}, ValueError, r"labels must have shape \[2\]"),
        ({"labels": [0, 1]}, TypeError, "labels must be a tensor"),
        ({"cosine": torch.zeros(2, 3, 1)}, ValueError, r"cosine must have shape \[B, C\]"),
        ({"cosine": torch.zeros(2, 3, dtype=torch.int64)}, TypeError, "cosine must be floating point"),
        ({"slope": "true"}, ValueError, "slope must be one of clamped, unit"),
        ({"m1": 0}, ValueError, "m1 must be above 0"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        combined_margin(**{"cosine": torch.zeros(2, 3), "labels": torch.tensor([0, 1])} | change)
