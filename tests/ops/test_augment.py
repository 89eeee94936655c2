from dataclasses import fields, replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite import Augment, AugmentParams
from fulgurite.functional import augment

from ..support import FLOATS, TOLERANCE, golden_cases, on, relative_error
from . import references
from .references import random_params

sides = st.integers(1, 19)


@golden_cases("augment")
def test_matches_the_original_kernels(case, device):
    case = on(device, case)
    params = AugmentParams(**{f.name: case[f.name] for f in fields(AugmentParams) if f.name in case})
    assert_close(
        augment(case["images"], params, size=case["size"].tolist()), case["output"], atol=2e-5, rtol=1e-5
    )


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    channels=st.integers(1, 6),
    image=st.tuples(sides, sides),
    size=st.tuples(sides, sides),
    elastic=st.booleans(),
)
def test_matches_the_five_steps_on_any_shape(device, channels, image, size, elastic):
    torch.manual_seed(sum(image))
    images = torch.randint(256, (2, channels, *image), dtype=torch.uint8).to(device)
    params = random_params(2, channels, size, device, elastic)
    mean, std = torch.rand(channels), torch.rand(channels) + 0.5
    expected = (references.augment(images, params, size) - mean[:, None, None]) / std[:, None, None]
    output = augment(images, params, size=size, mean=mean.tolist(), std=std.tolist())
    assert_close(output.cpu(), expected.float(), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_keeps_the_dtype_or_casts(device, dtype):
    images, params = torch.rand(2, 3, 9, 21).to(device, dtype), random_params(2, 3, (9, 21), device)
    expected = references.augment(images, params, (9, 21))
    kept, cast = augment(images, params), augment(images.float(), params, dtype=dtype)
    assert kept.dtype == cast.dtype == dtype
    assert max(relative_error(kept, expected), relative_error(cast, expected)) < TOLERANCE[dtype]


def test_float64_stays_float64(device):
    images, params = torch.rand(2, 1, 5, 8).double().to(device), random_params(2, 1, (5, 8), device)
    assert relative_error(augment(images, params), references.augment(images, params, (5, 8))) < 1e-13


def test_channels_last_comes_back_channels_last(device):
    images, params = torch.rand(2, 3, 9, 21, device=device), random_params(2, 3, (12, 17), device)
    output = augment(images.contiguous(memory_format=torch.channels_last), params, size=(12, 17))
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_close(output, augment(images, params, size=(12, 17)))


def test_levels_may_be_numbers_lists_or_tensors(device):
    images, params = torch.rand(2, 3, 5, 7, device=device), random_params(2, 3, (5, 7), device)
    plain, half = augment(images, params), torch.full((3, 1, 1), 0.5, device=device)
    assert_close(augment(images, params, mean=0.5), plain - 0.5)
    assert_close(augment(images, params, std=[0.5]), plain * 2)
    assert_close(augment(images, params, mean=half, std=(0.5,) * 3), plain * 2 - 1)


def test_neutral_draws_copy_the_pixels_exactly(device):
    images = torch.randn(2, 2, 7, 10, device=device, requires_grad=True)
    params = Augment().sample(images)
    assert torch.equal(augment(images, params), images)
    assert torch.equal(augment(images, replace(params, flip=~params.flip)), images.flip(3))
    assert not augment(images, params).requires_grad


@pytest.mark.slow
def test_one_compilation_serves_every_image_size(device):
    torch.compiler.reset()
    module = Augment(size=(8, 10), mean=0.5, std=0.5).eval()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for shape in [(2, 3, 8, 10), (4, 3, 9, 12), (4, 3, 8, 12), (5, 3, 11, 10)]:
            images = torch.rand(shape, device=device)
            assert_close(compiled(images), module(images))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_wild_draws_read_nothing(device, value):
    params = replace(random_params(1, 1, (4, 5), device), translate=torch.full((1, 2), value, device=device))
    assert not augment(torch.ones(1, 1, 4, 5, device=device), params).any()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"images": torch.zeros(3, 4, 5)}, ValueError, r"images must have shape \[N, C, H, W\].*\[3, 4, 5\]"),
        ({"images": torch.zeros(2, 3, 4, 5, dtype=torch.int64)}, TypeError, "uint8 or floating point"),
        ({"images": torch.zeros(1, 3, 4, 5)}, ValueError, r"params.angle must have shape \[1\]"),
        ({"images": torch.zeros(2, 1, 4, 5)}, ValueError, r"params.color must have shape \[2, 1, 4\]"),
        ({"images": torch.zeros(2, 3, 4, 5, device="meta")}, ValueError, "one device"),
        ({"size": (5, 4)}, ValueError, r"params.displacement must have shape \[2, 2, 5, 4\]"),
        ({"size": (0, 4)}, ValueError, "size must be"),
        ({"mean": (0.5, 0.5)}, ValueError, "mean has 2 values, but the images have 3 channels"),
        ({"std": 0}, ValueError, "std must be above 0"),
        ({"dtype": torch.uint8}, TypeError, "dtype must be"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        augment(**{"images": torch.zeros(2, 3, 4, 5), "params": random_params(2, 3, (4, 5))} | change)
