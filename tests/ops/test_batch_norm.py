"""The fused norms against torch's own modules in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fulgurite.ops.resnet.batch_norm import is_fusable, join_and_normalize, normalize_and_activate

from ..support import needs_gpu, relative_error, scattered

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FORMS = ["activation", "stem", "plain", "into a stride", "after a stride", "last"]


class Layers(nn.Module):
    """One of the forms in which a residual network uses the ops."""

    def __init__(self, form, channels):
        super().__init__()
        self.form, self.strided = form, form in ("stem", "into a stride")
        self.norm = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.3)
        self.prelu = nn.PReLU(channels) if form in ("activation", "stem") else None
        self.skip_norm = nn.BatchNorm2d(channels) if form == "after a stride" else None
        self.next_norm = None if form == "activation" else nn.BatchNorm2d(channels)
        for parameter in self.parameters():  # a weight near 0 would leave the next norm only rounding errors
            parameter.data = torch.randn(channels).sign() * (0.5 + torch.rand(channels))

    def fused(self, branch, skip):
        if self.form == "activation":
            return (normalize_and_activate(branch, self.norm, self.prelu),)
        options = {"prelu": self.prelu} if self.prelu else {"skip": skip, "skip_norm": self.skip_norm}
        outputs = join_and_normalize(branch, self.norm, self.next_norm, strided=self.strided, **options)
        return outputs[:1] if self.form == "last" else outputs

    def plain(self, branch, skip):
        x = self.norm(branch)
        x = self.prelu(x) if self.prelu else x + (self.skip_norm(skip) if self.skip_norm else skip)
        if self.form == "activation":
            return (x,)
        outputs = self.next_norm(x), x[:, :, ::2, ::2] if self.strided else x
        return outputs[:1] if self.form == "last" else outputs


def results(layers, method, inputs):
    """Outputs, gradients and running statistics by name."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = getattr(layers, method)(*inputs)
    draws = torch.Generator().manual_seed(1)
    upstream = [(torch.randn(y.shape, generator=draws) + 0.5).bfloat16().to(y) for y in outputs]
    torch.autograd.backward(outputs, upstream)
    found = {f"output {n}": y for n, y in enumerate(outputs)} | dict(layers.named_buffers())
    found |= {f"input {n}": x.grad for n, x in enumerate(inputs) if x.grad is not None}
    return found | {name: parameter.grad for name, parameter in layers.named_parameters()}


def check(form, inputs, tolerance):
    layers = Layers(form, inputs[0].shape[1]).to(DEVICE)
    wanted = results(copy.deepcopy(layers).double(), "plain", [x.double() for x in inputs])
    found = results(layers, "fused", inputs)
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        if value.double().norm() < 1e-6:  # a shift that the next norm undoes
            assert found[name].norm() < tolerance * wanted["next_norm.bias"].norm(), name
        else:
            assert relative_error(found[name], value) < tolerance, name


def maps(shape, dtype=torch.float32):
    return [(2 * torch.randn(shape, device=DEVICE) + 1).to(dtype) for _ in range(2)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_results_gradients_and_statistics_are_torchs(form, dtype):
    check(form, maps((5, 128, 7, 10), dtype), TOLERANCE[dtype])


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(FORMS), st.integers(4, 7), st.sampled_from([1, 3]), st.integers(2, 6), st.integers(1, 6)
)
def test_any_shape_and_strides(form, batch, columns, height, width):
    check(form, [scattered(x) for x in maps((batch, 64 * columns, height, width))], 2e-4)


def test_a_mean_far_from_zero_costs_no_variance():
    norm, source = nn.BatchNorm2d(64, momentum=1.0).to(DEVICE), maps((4, 64, 9, 5))[0] + 3000
    normalize_and_activate(source, norm, nn.PReLU(64).to(DEVICE))
    assert relative_error(norm.running_var, source.double().var((0, 2, 3))) < 1e-5


def test_a_nan_spoils_its_own_channel_alone():
    layers, inputs = Layers("plain", 64).to(DEVICE), maps((3, 64, 4, 5))
    inputs[0][1, 7, 2, 3] = torch.nan
    spoilt = layers.fused(*inputs)[0].isnan()
    assert spoilt[:, 7].all() and spoilt.sum() == spoilt[:, 7].numel()
    assert layers.norm.running_var.isnan().nonzero().tolist() == [[7]]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["stem", "after a stride"])
def test_a_second_run_gives_the_same_bits_and_the_inputs_are_untouched(form):
    layers, inputs = Layers(form, 64).to(DEVICE), maps((6, 64, 9, 11))
    inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    copies = copy.deepcopy(layers), "fused", copy.deepcopy(inputs)
    torch.testing.assert_close(results(layers, "fused", inputs), results(*copies), rtol=0, atol=0)
    torch.testing.assert_close(inputs, copies[2], rtol=0, atol=0)


def test_other_norms_are_left_to_torch():
    assert is_fusable(nn.BatchNorm2d(192))
    others = [{"affine": False}, {"track_running_stats": False}, {"momentum": None}]
    norms = [nn.BatchNorm2d(64).eval(), nn.SyncBatchNorm(64), nn.BatchNorm2d(96)]
    assert not any(map(is_fusable, norms + [nn.BatchNorm2d(64, **settings) for settings in others]))


@needs_gpu
@pytest.mark.parametrize("form", ["stem", "after a stride"])
def test_many_tiles_a_lane(form):
    check(form, maps((61, 64, 57, 55), torch.bfloat16), TOLERANCE[torch.bfloat16])
