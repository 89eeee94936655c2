"""The convolutions' kernels against torch's in float64, on operands that are rounded already."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fulgurite.kernels import resnet as kernels

from ..support import hopper_or_interpreter, needs_fp8, relative_error

pytestmark = hopper_or_interpreter
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter's bfloat16 is wrong
FP8 = torch.float8_e4m3fn
ROUNDING = 3e-3  # of a result in bfloat16
# Images, input and output channels, height, width and stride.
CASES = [
    (3, 64, 64, 2, 5, 1),
    (3, 64, 64, 4, 3, 2),
    (130, 64, 128, 1, 2, 1),
    (2, 128, 128, 3, 4, 2),
    (2, 128, 256, 2, 1, 1),
    (2, 256, 128, 1, 1, 2),
    pytest.param((300, 64, 64, 37, 29, 1), marks=needs_fp8),
    pytest.param((256, 256, 512, 14, 13, 1), marks=needs_fp8),
    pytest.param((129, 512, 512, 7, 14, 2), marks=needs_fp8),
]


def random_map(*shape, mean=0.0):
    """Values that 8 bits hold exactly."""
    values = (torch.randn(shape, device=DEVICE) + mean).to(FP8).to(HALF)
    return values.contiguous(memory_format=torch.channels_last)


def transposed(values):
    padded = F.pad(values, (0, 0, 0, 0, 0, 0, 0, -len(values) % 128))
    return padded.unflatten(0, (-1, 128)).permute(0, 3, 4, 2, 1).contiguous()


def random_layer(source, *, activated):
    mean, gain, shift, slopes = torch.randn(4, source.shape[1], device=DEVICE)
    stats = torch.stack([mean, torch.ones_like(mean), gain, shift])
    return kernels.batch_norm_backward.Layer(source, stats, slopes if activated else None)


def operands(values, weight, dtype):
    """In 8 bits they come with scales, by which the second result is what the matrix stands for."""
    matrix = weight.permute(0, 2, 3, 1).contiguous().to(dtype)
    if dtype != FP8:
        return [(values, None), (matrix, None)], weight.double()
    scale, scales = torch.tensor([0.3], device=DEVICE), 0.5 + torch.rand(len(weight), device=DEVICE)
    return [(values.to(FP8), scale), (matrix, scales)], weight.double() * (scale * scales).view(-1, 1, 1, 1)


def check_forward(case, dtype):
    count, inputs, outputs, height, width, stride = case
    source = random_map(count, inputs, height, width, mean=0.5)
    given, weight = operands(source, random_map(outputs, inputs, 3, 3), dtype)
    output, moments = kernels.conv.forward(*given, stride, HALF)
    wanted = F.conv2d(source.double(), weight, None, stride, 1)
    assert relative_error(output, wanted) < ROUNDING
    for power, sums in enumerate(moments.unflatten(0, (2, -1)).sum(1), 1):
        assert relative_error(sums, wanted.pow(power).sum((0, 2, 3))) < (3e-3 if dtype == FP8 else 1e-5)


def check_input_grad(case, dtype, activated):
    count, inputs, outputs, height, width, stride = case
    layer = random_layer(random_map(count, inputs, height, width), activated=activated)
    gradient = random_map(count, outputs, -(-height // stride), -(-width // stride))
    given, weight = operands(gradient, random_map(inputs, outputs, 3, 3), dtype)
    found, partial = kernels.conv.input_grad(*given, stride, layer, peak=activated)
    wanted = torch.nn.grad.conv2d_input(found.shape, weight.transpose(0, 1), gradient.double(), stride, 1)
    assert relative_error(found, wanted) < ROUNDING
    sums = kernels.batch_norm_backward.finalize(partial, layer.stats, count * height * width, peak=activated)
    exact = layer._replace(source=layer.source.float())
    separate = kernels.batch_norm_backward.reduce(
        wanted.float().contiguous(memory_format=torch.channels_last), exact, peak=activated
    )
    assert max(map(relative_error, sums.gradients, separate.gradients)) < (2e-3 if dtype == FP8 else 1e-4)
    if activated:
        ratio = sums.corrections[2] / separate.corrections[2]
        assert ratio.min() > 0.99 and ratio.median() < 1.5


def check_weight_grad(case):
    count, inputs, outputs, height, width, stride = case
    source = random_map(count, inputs, height, width)
    gradient = random_map(count, outputs, -(-height // stride), -(-width // stride))
    scales = torch.tensor([[0.3], [5.0]], device=DEVICE)
    given = [
        (transposed(x).to(FP8), scale.clone()) for x, scale in zip((source, gradient), scales, strict=True)
    ]
    wanted = torch.nn.grad.conv2d_weight(
        source.double(), (outputs, inputs, 3, 3), gradient.double(), stride, 1
    )
    assert relative_error(kernels.conv_weight_grad.weight_grad(*given, stride), 1.5 * wanted) < 5e-3


@pytest.mark.parametrize("dtype", [HALF, FP8], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_convolution_and_its_moments(case, dtype):
    check_forward(case, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "activated"), [(FP8, False), (FP8, True), (HALF, True)], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_gradient_for_the_input_and_its_norms_sums(case, dtype, activated):
    check_input_grad(case, dtype, activated)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_gradient_for_the_weights(case):
    check_weight_grad(case)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(2, 5), st.integers(1, 5), st.integers(1, 5), st.integers(1, 2))
def test_any_size(count, height, width, stride):
    case = count, 64, 64, height, width, stride
    check_forward(case, FP8)
    check_input_grad(case, FP8, activated=True)
    check_weight_grad(case)


@needs_fp8
def test_a_long_sum_of_one_sign_does_not_drift():
    """Hopper accumulates 8-bit products in about 14 bits."""
    source, gradient = (random_map(512, 64, 56, 56, mean=0.1) for _ in range(2))
    given = [(transposed(x).to(FP8), torch.ones(1, device=DEVICE)) for x in (source, gradient)]
    wanted = torch.nn.grad.conv2d_weight(source.float(), (64, 64, 3, 3), gradient.float(), 1, 1)
    assert relative_error(kernels.conv_weight_grad.weight_grad(*given, 1), wanted) < 3e-2


@pytest.mark.parametrize("peak", [False, True])
def test_many_splits_are_merged(peak, monkeypatch):
    tiles = pytest.importorskip("fulgurite.kernels.resnet.batch_norm_tiles")
    monkeypatch.setattr(tiles, "_MERGED_SPLITS", 3)
    sums = torch.rand(2, 1031, 128, device=DEVICE)
    first, last = tiles.merge_splits(sums, peak=peak)
    assert len(first) == 3 and relative_error(first.sum(0), sums[0].sum(0)) < 1e-6
    assert relative_error(*((x.amax(0) if peak else x.sum(0)) for x in (last, sums[1]))) < 1e-6


def check_rounded(rounded, wanted):
    """Three bits of mantissa leave an error of 2.6%. The interpreter's rounding is worse."""
    assert relative_error(rounded.values.float() * rounded.scale, wanted) < (
        0.03 if DEVICE == "cuda" else 0.15
    )
    assert torch.equal(rounded.transposed.float(), transposed(rounded.values.float()))


@pytest.mark.parametrize("activated", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e3])
def test_maps_of_any_size_are_rounded_in_both_layouts(activated, size):
    layer = random_layer(random_map(131, 128, 2, 3), activated=activated)
    exact = layer._replace(source=layer.source.float())
    small = layer._replace(stats=layer.stats * size)
    wanted = size * kernels.batch_norm.apply(*exact, reverse=False)
    check_rounded(kernels.fp8.apply(small, *small.stats[2:], reverse=activated), wanted)

    gradient = random_map(131, 128, 2, 3).float() * size
    sums = kernels.batch_norm_backward.reduce(gradient, layer, peak=True)
    wanted = kernels.batch_norm_backward.input_grad(gradient, exact, sums, reverse=False)
    check_rounded(kernels.fp8.input_grad(gradient, layer, sums, reverse=not activated), wanted)


def test_one_outlying_gradient_neither_saturates_nor_erases_the_rest():
    layer, gradient = random_layer(random_map(40, 64, 2, 2), activated=False), random_map(40, 64, 2, 2)
    gradient[7] *= 300
    sums = kernels.batch_norm_backward.reduce(gradient, layer, peak=True)
    wanted = kernels.batch_norm_backward.input_grad(gradient, layer, sums, reverse=False)
    values, _, scale = kernels.fp8.input_grad(gradient, layer, sums, reverse=False)
    assert values.float().abs().max() < 448
    assert max(map(relative_error, values.float() * scale, wanted)) < (0.05 if DEVICE == "cuda" else 0.3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_weights_become_two_matrices_and_in_8_bits_get_a_scale_a_row(layout):
    sizes = torch.logspace(-8, 2, 32, device=DEVICE).view(-1, 1, 1, 1)
    weight = (torch.randn(32, 16, 3, 3, device=DEVICE) * sizes).contiguous(memory_format=layout)
    weight[5] = 0
    wanted = weight.permute(0, 2, 3, 1), weight.permute(1, 2, 3, 0)
    for (values, scales), matrix in zip(kernels.conv_weights.matrices(weight, HALF), wanted, strict=True):
        assert scales is None and torch.equal(values, matrix.to(HALF))
    for (values, scales), matrix in zip(kernels.conv_weights.matrices(weight, FP8), wanted, strict=True):
        found = values.float() * scales.view(-1, 1, 1, 1)
        assert max(map(relative_error, found, matrix)) < (0.05 if DEVICE == "cuda" else 0.5)
