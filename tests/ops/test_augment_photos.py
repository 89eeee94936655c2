"""Resizing, resized crops, padding modes, erasing and the per-sample probability."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite import Augment
from fulgurite.functional import augment

from .references import random_params

sides = st.integers(1, 19)
any_shape = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=12, phases=[Phase.generate]
)
TORCH_PADDING = {"edge": "border", "reflect": "reflection"}


def read_positions(params, size):
    """The canvas position that each output pixel reads, straight from the formula."""
    height, width = size
    row, column = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    positions = []
    for angle, (tx, ty), (sx, sy), flip, (dx, dy) in zip(
        *(x.cpu() for x in (params.angle, params.translate, params.scale, params.flip, params.displacement)),
        strict=True,
    ):
        p, q = (column - width / 2 - tx) / sx, (row - height / 2 - ty) / sy
        u, v = (
            p * angle.cos() + q * angle.sin() + width / 2 + dx,
            q * angle.cos() - p * angle.sin() + height / 2 + dy,
        )
        positions.append(torch.stack([u, v], 2).flip(1) if flip else torch.stack([u, v], 2))
    return torch.stack(positions)


@any_shape
@given(image=st.tuples(sides, sides), size=st.tuples(sides, sides), antialias=st.booleans())
def test_resizing_is_bilinear_interpolation_of_the_whole_image(device, image, size, antialias):
    images = torch.rand(2, 2, *image, device=device)
    expected = F.interpolate(images.double(), size, mode="bilinear", antialias=antialias).float()
    assert_close(Augment(size=size, resize=True, antialias=antialias)(images), expected)
    assert_close(
        Augment(size=size, crop_area=(0.1, 0.5), erase=1, antialias=antialias).eval()(images), expected
    )


@pytest.mark.parametrize("padding", ["zeros", "edge", "reflect"])
def test_a_warped_window_reads_the_image_around_it(device, padding):
    images, size = torch.rand(2, 3, 13, 22), (9, 20)
    window = torch.tensor([[3, 1.5, 14, 9], [-20, -9, 45, 30]])
    params = replace(random_params(2, 3, size, device), window=window.to(device))
    canvas = read_positions(params, size)
    source = (
        window[:, None, None, :2]
        + (canvas + 0.5) / torch.tensor([20, 9]) * (window[:, 2:] - window[:, :2])[:, None, None]
    )
    grid = 2 * (source - 0.5) / torch.tensor([21, 12]) - 1
    pixels = F.grid_sample(
        images, grid, padding_mode=TORCH_PADDING.get(padding, "border"), align_corners=True
    )
    offset, gain, row_ramp, column_ramp = params.color.cpu()[..., None, None].unbind(2)
    expected = (
        pixels * (1 + gain)
        + offset
        + row_ramp * (canvas[:, None, ..., 1] - 4.5)
        + column_ramp * (canvas[:, None, ..., 0] - 10)
    )
    if padding == "zeros":
        expected *= ((source >= 0) & (source < torch.tensor([22, 13]))).all(3)[:, None]
    output = augment(images.to(device), params, size=size, padding=padding, antialias=False)
    assert_close(output.cpu(), expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize(("padding", "mode"), [("edge", "replicate"), ("reflect", "reflect")])
def test_padding_to_a_larger_canvas_equals_torchs(device, padding, mode):
    images, module = torch.rand(2, 1, 5, 8, device=device), Augment(size=(10, 19), padding=padding)
    expected = F.pad(images, (5, 6, 2, 3), mode)
    assert_close(module(images), expected)
    assert torch.equal(module.move_masks(images, module.sample(images)), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("padding", ["edge", "reflect"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30])
def test_wild_windows_stay_within_the_image(device, padding, value):
    images = torch.ones(1, 1, 4, 5, device=device)
    params = replace(Augment().sample(images), window=torch.tensor([[0, 0, value, value]], device=device))
    assert torch.equal(augment(images, params, padding=padding), images)


def test_erasing_zeroes_the_normalised_output_after_the_flip(device):
    images, module = torch.rand(2, 3, 7, 20, device=device), Augment(flip=1, mean=2)
    params = module.sample(images)
    expected = module(images, params)
    expected[0, :, 2:5, 1:18] = 0
    erase = torch.tensor([[1, 2.2, 17.6, 5], [0, 0, 0, 0]], device=device)
    assert_close(module(images, replace(params, erase=erase)), expected)


@pytest.mark.parametrize("size", [(60, 80), (100, 100)])
def test_crops_fit_and_have_the_asked_area_and_aspect(size):
    window = Augment(crop_area=(0.1, 0.9)).sample(torch.empty(1).expand(20_000, 1, *size)).window
    width, height = (window[:, 2:] - window[:, :2]).T
    quantiles = torch.linspace(0, 1, 9)
    assert window.min() >= 0 and (window[:, 2:].amax(0) <= torch.tensor(size[::-1]) + 1e-4).all()
    assert_close(
        (width * height / (size[0] * size[1])).quantile(quantiles), 0.1 + 0.8 * quantiles, atol=0.01, rtol=0
    )
    assert [x.item() for x in (width / height).aminmax()] == pytest.approx([3 / 4, 4 / 3], abs=1e-3)
    assert_close((window[:, 1] / (size[0] - height + 1e-3)).quantile(quantiles), quantiles, atol=0.02, rtol=0)


def test_a_crop_of_a_long_image_keeps_its_aspect_and_shrinks():
    window = Augment(crop_area=(0.9, 1)).sample(torch.empty(50, 1, 30, 300)).window
    assert_close(window[:, 2:] - window[:, :2], torch.tensor([40.0, 30]).expand(50, 2))


def test_the_share_of_erased_images_and_pixels():
    erased = (
        Augment(erase=0.3, erase_area=(0.1, 0.3))(torch.ones(2000, 1, 15, 20)).eq(0).float().mean((1, 2, 3))
    )
    assert (erased > 0).float().mean().item() == pytest.approx(0.3, abs=0.03)
    assert erased[erased > 0].mean().item() == pytest.approx(0.2, abs=0.01)


def test_images_that_the_probability_skips_are_treated_as_in_eval_mode():
    images = torch.rand(1000, 1, 6, 9)
    strengths = {"degrees": 20, "flip": 1, "color_offset": 0.1, "elastic_amplitude": 2, "erase": 1}
    module = Augment(size=(5, 7), crop_area=(0.3, 0.8), probability=0.25, **strengths)
    changed = ((module(images) - module.eval()(images)).abs() > 1e-5).flatten(1).any(1)
    assert changed.float().mean().item() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"crop_area": (0.9, 0.1)}, r"crop_area must be a \(least, most\) pair"),
        ({"crop_area": (8, 100)}, "crop_area must be at most 1"),
        ({"erase_aspect": (0, 1)}, "erase_aspect must be above 0"),
        ({"padding": "border"}, "padding must be one of zeros, edge, reflect"),
        ({"probability": 1.5}, "probability must be at most 1"),
    ],
)
def test_senseless_settings_are_named(setting, words):
    with pytest.raises(ValueError, match=words):
        Augment(**setting)
