import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fulgurite import Augment
from fulgurite.ops.augment.elastic import blur

from ..support import TOLERANCE, relative_error

STRONG = {
    "degrees": 20,
    "max_shift": 2,
    "max_zoom": 1.2,
    "flip": 0.5,
    "color_gain": 0.1,
    "elastic_amplitude": 2,
}


def test_draws_have_the_stated_distributions(device):
    augment = Augment(
        degrees=30,
        max_shift=(2, 5),
        max_zoom=(2, 1.25),
        flip=0.2,
        color_offset=0.1,
        color_gain=0.3,
        color_ramp=(1, 2),
    )
    params = augment.sample(torch.empty(20_000, 2, 1, 1, device=device))
    quantiles = torch.linspace(0, 1, 9, device=device)
    for values, low, high in [
        (params.angle, -math.pi / 6, math.pi / 6),
        (params.translate[:, 0], -2, 2),
        (params.translate[:, 1], -5, 5),
        (params.scale[:, 0], 0.5, 2),
        (params.scale[:, 1], 0.8, 1.25),
    ]:
        assert_close((values.quantile(quantiles) - low) / (high - low), quantiles, atol=0.015, rtol=0)
    assert params.flip.float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert params.color.std((0, 1)).tolist() == pytest.approx([0.1, 0.3, 2, 1], rel=0.02)
    assert params.displacement is None


def test_the_elastic_field_moves_pixels_by_0_282_amplitudes(device):
    params = Augment(elastic_amplitude=5, elastic_radius=3).sample(torch.empty(64, 1, 61, 90, device=device))
    assert params.displacement.shape == (64, 2, 61, 90)
    assert params.displacement[..., 10:-10, 10:-10].float().std().item() == pytest.approx(0.282 * 5, rel=0.04)


def slow_blur(noise, radius):
    reach = math.ceil(3 * radius)
    steps = torch.arange(-reach, reach + 1.0)
    window = torch.exp(-(steps[:, None] ** 2 + steps**2) / (2 * radius**2))
    return F.conv2d(noise[:, None], (window / window.sum())[None, None], padding=reach)[:, 0]


@pytest.mark.parametrize(("size", "radius"), [((13, 22), 1.0), ((5, 9), 2.5), ((3, 1030), 1.2)])
def test_the_blur_is_a_whole_zero_padded_gaussian(size, radius):
    noise = torch.randn(2, *size)
    expected = slow_blur(noise, radius)
    assert relative_error(blur(noise, radius, 3.0), 3 * expected) < 1e-5


@pytest.mark.parametrize(
    "size", [(1, 1), (1, 7), (13, 22), (33, 1), (64, 47), (112, 96), (112, 112), (127, 128), (5, 129)]
)
@pytest.mark.parametrize("radius", [0.5, 4.0])
def test_the_blur_of_float16_noise(device, size, radius):
    noise = torch.randn(6, *size).half()
    expected = 3 * slow_blur(noise.float(), radius).view(3, 2, *size)
    with torch.autocast(device.type, torch.bfloat16):
        field = blur(noise.to(device).view(3, 2, *size), radius, 3.0)
    assert field.dtype == torch.float16
    assert relative_error(field, expected) < TOLERANCE[torch.float16]


def test_forward_applies_what_sample_draws(device):
    images = torch.rand(3, 3, 9, 14, device=device)
    first, second = (Augment(**STRONG, size=(11, 12), mean=0.5, seed=4) for _ in range(2))
    assert_close(first(images), second(images, second.sample(images)))


def test_every_distortion_is_off_until_asked_for(device):
    images = torch.rand(3, 2, 9, 14, device=device)
    assert torch.equal(Augment()(images), images)
    assert Augment(**STRONG)(images[:0]).shape == (0, 2, 9, 14)


def test_eval_mode_only_centres_and_normalises(device):
    images = torch.randint(256, (2, 3, 9, 14), dtype=torch.uint8, device=device)
    augment = Augment(**STRONG, size=(12, 11), mean=0.5, std=0.25).eval()
    assert_close(augment(images), (F.pad(images[..., 2:13] / 255, (0, 0, 1, 2)) - 0.5) / 0.25)


def test_a_seed_gives_its_own_stream():
    images, augment = torch.rand(2, 1, 6, 7), Augment(**STRONG, seed=1)
    twin, state = copy.deepcopy(augment), torch.get_rng_state()
    first, second = augment(images), augment(images)
    assert not torch.equal(first, second)
    assert torch.equal(first, twin(images))
    assert not torch.equal(first, Augment(**STRONG, seed=2)(images))
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_and_half_change_nothing(device):
    images = torch.rand(2, 3, 9, 14, device=device)
    expected = Augment(**STRONG, seed=0)(images)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(Augment(**STRONG, seed=0).half()(images), expected)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"max_zoom": 0.9}, "max_zoom must be at least 1"),
        ({"max_zoom": (1.1, 0.5)}, "max_zoom must be at least 1"),
        ({"flip": 50}, "flip must be at most 1"),
        ({"degrees": float("nan")}, "degrees must be finite"),
        ({"degrees": "10"}, "degrees must be a number"),
        ({"max_shift": (1, 2, 3)}, r"max_shift must be one number or an \(x, y\) pair"),
        ({"elastic_radius": 0}, "elastic_radius must be above 0"),
        ({"std": (1, 0, 1)}, "std must be above 0"),
        ({"size": (3, 112, 112)}, "size must be"),
        ({"resize": "false"}, "resize must be True or False"),
        ({"seed": "x"}, "seed must be a number"),
    ],
)
def test_senseless_settings_are_named(setting, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Augment(**setting)


def test_settings_may_be_arrays():
    augment = Augment(size=np.array([8, 6]), mean=torch.tensor([0.5, 0.25]).view(2, 1, 1), std=np.float32(2))
    assert (augment.size, augment.mean, augment.std) == ((8, 6), (0.5, 0.25), (2,))


def test_images_that_look_channels_last_warn():
    with pytest.warns(UserWarning, match="permute"):
        Augment()(torch.zeros(1, 32, 32, 3))
