"""A module that has seen a batch's layout skips its checks and planning, which must change no result."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from fulgurite import Augment
from fulgurite.augmentation import module
from fulgurite.kernels.augment import warp_launch

from ..support import needs_gpu, scattered

AFFINE = {"degrees": 20, "max_shift": 2, "max_zoom": 1.2, "flip": 0.5, "color_gain": 0.1, "color_ramp": 0.01}


def pixels(device, *shape):
    return torch.randint(256, shape or (3, 3, 9, 14), dtype=torch.uint8).to(device)


def used(images, **settings):
    augment = Augment(**AFFINE | settings)
    augment(images), augment(images)
    return augment


def assert_follows_sample(augment, images):
    """Two calls give what ``sample`` draws, and leave torch's generator where that leaves it."""
    torch.manual_seed(2**63 + 1)
    results = augment(images), augment(images), torch.rand(3, device=images.device)
    torch.manual_seed(2**63 + 1)
    expected = [augment(images, augment.sample(images)) for _ in range(2)]
    assert_close(
        results, (*expected, torch.rand(3, device=images.device)), atol=1e-5, rtol=0, check_stride=True
    )


@pytest.mark.parametrize("channels", [1, 3, 4, 7])
def test_later_calls_draw_what_sample_draws(device, channels):
    images = pixels(device, 3, channels, 9, 14)
    assert_follows_sample(used(images, size=(11, 12), mean=0.5, std=0.25), images)


def test_later_calls_keep_to_the_modules_own_stream(device):
    images, first, second = pixels(device), Augment(**AFFINE, seed=4), Augment(**AFFINE, seed=4)
    for _ in range(3):
        assert_close(first(images), second(images, second.sample(images)))


@pytest.mark.parametrize("settings", [{}, {"erase": 0.5}, {"views": 2}, {"seed": 1}])
def test_a_given_generator_yields_the_very_bits_of_sample(device, settings):
    images = pixels(device, 3, 3, 8, 14)
    augment = used(images, **settings)
    ours, theirs = (torch.Generator(device).manual_seed(5) for _ in range(2))
    for _ in range(2):
        draws = [augment.sample(images, generator=theirs) for _ in range(augment.views)]
        expected = augment(images, draws if len(draws) > 1 else draws[0])
        assert_close(augment(images, generator=ours), expected, rtol=0, atol=0)


def test_a_given_generator_reaches_each_image_of_a_list(device):
    images, augment = [pixels(device, 3, 5, width) for width in (6, 7)], Augment(**AFFINE)
    first, second = (augment(images, generator=torch.Generator(device).manual_seed(5)) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


def test_a_layout_is_checked_once(monkeypatch):
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    images = pixels("cuda" if torch.cuda.is_available() else "cpu")
    augment = used(images).eval().train()
    monkeypatch.setattr(module, "stacked_shapes", lambda _: pytest.fail("checked again"))
    assert augment(images.clone()).shape == images.shape
    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    with pytest.raises(pytest.fail.Exception):
        augment(images)


def test_each_layout_has_its_own_plan(device):
    images = pixels(device)
    augment = used(images)
    unaligned = pixels(device, images.numel() + 1)[1:].view(images.shape)
    channels_last = images.contiguous(memory_format=torch.channels_last)
    for other in (images[:2], (images / 255).requires_grad_(), channels_last, scattered(images), unaligned):
        assert_follows_sample(augment, other)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("degrees", 90),
        ("size", (5, 6)),
        ("mean", (0.1,)),
        ("padding", "edge"),
        ("erase", 1),
        ("training", False),
    ],
)
def test_an_assigned_setting_takes_effect(device, name, value):
    images = pixels(device)
    augment = used(images)
    setattr(augment, name, value)
    assert_follows_sample(augment, images)


def test_an_assigned_tensor_may_change_in_place(device):
    images, augment = pixels(device), Augment()
    augment.mean = torch.zeros(3, device=device)
    before = augment(images)
    augment.mean[1] = 1
    assert_close(augment(images)[:, 1], before[:, 1] - 1)


def test_bad_images_are_still_named(device):
    images = pixels(device)
    augment = used(images, mean=(0.4, 0.5, 0.6))
    with pytest.raises(TypeError, match="must be uint8 or floating point"):
        augment(images.char())
    with pytest.raises(ValueError, match="mean has 3 values"):
        augment(images[:, :2])


def test_the_plain_path_takes_images_that_have_no_address():
    augment, images = Augment(flip=1), torch.rand(2, 3, 1, 4, 5)
    assert_close(torch.func.vmap(augment, randomness="same")(images), images.flip(-1))
    gradient = torch.func.grad(lambda weight, x: weight * augment(x).sum())(torch.ones(()), images[0])
    assert_close(gradient, images[0].sum())


def test_plans_are_neither_saved_nor_shared_with_a_changed_copy(device):
    images = pixels(device)
    augment = used(images)
    assert pickle.dumps(augment) == pickle.dumps(Augment(**AFFINE))
    twin = copy.copy(augment)
    twin.degrees = 0
    assert_follows_sample(twin, images)
    assert_follows_sample(augment, images)


@needs_gpu
@pytest.mark.parametrize("shape", [(512, 3, 112, 112), (700, 3, 130, 24), (40_000, 3, 2, 2)])
def test_large_batches(shape, monkeypatch):
    """A program takes several bands of the first two. The last has more draws than the GPU has threads."""
    images = pixels("cuda", *shape)
    augment = used(images)
    assert_follows_sample(augment, images)
    params = augment.sample(images)
    fused = augment(images, params)
    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    assert ((fused - augment(images, params)).abs() > 1e-3).float().mean() < 1e-4  # on the image's very edge


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "layout", "settings"),
    [
        ((5, 3, 112, 112), torch.contiguous_format, {}),
        ((5, 3, 20, 28), torch.channels_last, {"size": (17, 22), "padding": "reflect"}),
        ((5, 7, 4, 12), torch.contiguous_format, {}),
    ],
)
def test_images_in_shared_memory_give_the_same(shape, layout, settings, monkeypatch):
    images, augment = pixels("cuda", *shape).contiguous(memory_format=layout), Augment(**AFFINE | settings)
    params = augment.sample(images)
    assert warp_launch._can_stage(images)
    staged = augment(images, params)
    monkeypatch.setattr(warp_launch, "_can_stage", lambda _: False)
    assert ((staged - augment(images, params)).abs() > 1e-4).float().mean() < 1e-4


@needs_gpu
def test_each_replay_of_a_graph_draws_anew():
    images, graph = pixels("cuda"), torch.cuda.CUDAGraph()
    augment = used(images)
    with torch.cuda.graph(graph):
        result = augment(images)
    graph.replay()
    first = result.clone()
    graph.replay()
    assert not torch.equal(result, first)
