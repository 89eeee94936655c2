import pytest
import torch

from fulgurite import functional
from fulgurite.kernels import rescale, smooth_l1, svm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSSES = {
    "svm": (
        svm,
        lambda x: functional.svm_loss(x, torch.zeros(len(x), dtype=torch.int64, device=DEVICE)),
    ),
    "smooth_l1": (smooth_l1, lambda x: functional.smooth_l1_loss(x, torch.zeros_like(x))),
}


@pytest.fixture(params=LOSSES)
def loss_and_passes(request, monkeypatch):
    """A fused loss, and a list that notes for each pass over the input whether it wrote a gradient."""
    module, loss = LOSSES[request.param]
    launch, passes = module.launch, []

    def spy(kernel, programs, tensors, *args, **options):
        passes.append(tensors[kernel.arg_names.index("gradient")] is not None)
        launch(kernel, programs, tensors, *args, **options)

    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    monkeypatch.setattr(module, "launch", spy)
    return loss, passes


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, [True, True]), (torch.bfloat16, [True, True]), (torch.float16, [False, True, True])],
)
def test_only_float16_and_a_second_backward_recompute(loss_and_passes, dtype, expected):
    loss, passes = loss_and_passes
    value = loss(torch.randn(3, 5, dtype=dtype, device=DEVICE, requires_grad=True))
    value.backward(retain_graph=True)
    value.backward()
    assert passes == expected


def test_no_gradient_is_made_under_no_grad(loss_and_passes):
    loss, passes = loss_and_passes
    with torch.no_grad():
        loss(torch.randn(3, 5, device=DEVICE, requires_grad=True))
    assert passes == [False]


def test_rescaling_strides_over_more_blocks_than_programs(monkeypatch):
    monkeypatch.setattr(rescale, "MAX_PROGRAMS", 2)
    values = torch.randn(5 * rescale.BLOCK + 3, device=DEVICE)
    expected = values * 3
    rescale.rescale(values, torch.tensor(3.0, device=DEVICE))
    assert torch.equal(values, expected)
