"""Each colour, filter and geometric operation, and the policies' own, against torchvision v2."""

import itertools
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from fulgurite import Augment
from fulgurite.augmentation import homographies
from fulgurite.ops.augment.policy import OPS

from .samples import applied, photo, photos

JITTER = {
    "brightness": (TF.adjust_brightness, [0.3, 1.0, 1.7]),
    "contrast": (TF.adjust_contrast, [0.0, 0.6, 1.9]),
    "saturation": (TF.adjust_saturation, [0.2, 1.0, 2.5]),
    "hue": (TF.adjust_hue, [-0.5, -0.07, 0.3]),
}
BILINEAR = InterpolationMode.BILINEAR
grey_and_rgb = pytest.mark.parametrize("channels", [1, 3])


def each(function, images, settings):
    return torch.stack(
        [function(image / 255, setting) for image, setting in zip(images, settings, strict=True)]
    )


def assert_same(result, expected):
    assert_close(result, expected, atol=1e-4, rtol=0)


@grey_and_rgb
@pytest.mark.parametrize("name", JITTER)
def test_jitter(device, name, channels):
    (adjust, factors), images = JITTER[name], photos(3, 19, 35, channels)
    images[:, :, 0, :2] = torch.tensor([0, 255])  # which have no hue
    assert_same(applied(images, device, **{name: factors}), each(adjust, images, factors))


def test_jitter_in_every_order(device):
    orders, factors = torch.tensor(list(itertools.permutations(range(4)))), [1.4, 1.6, 0.3, 0.2]
    images = photos(24, 5, 7)

    def adjust(image, order):
        for index in order:
            image = list(JITTER.values())[index][0](image, factors[index])
        return image

    fields = {name: [factor] * 24 for name, factor in zip(JITTER, factors, strict=True)}
    assert_same(applied(images, device, order=orders.argsort(1), **fields), each(adjust, images, orders))


def test_grayscale_then_blur_then_solarize(device):
    images = photos(2)
    result = applied(images, device, grayscale=[True, False], blur=[1.0, 0], solarize=[0.5, math.inf])
    assert_same(
        result[0], TF.solarize(TF.gaussian_blur(TF.rgb_to_grayscale(images[0] / 255, 3), 7, 1.0), 0.5)
    )
    assert_same(result[1], images[1] / 255)


@pytest.mark.parametrize("channels", [3, 5])
def test_blur(device, channels):
    images, sigmas = photos(3, 21, 34, channels), [0.1, 0.9, 2.0]
    expected = each(lambda x, sigma: TF.gaussian_blur(x, 2 * math.ceil(3 * sigma) + 1, sigma), images, sigmas)
    assert_same(applied(images, device, blur=sigmas), expected)


def test_a_blur_wider_than_the_image_is_cut_to_it(device):
    images = photos(1, 1, 6)
    assert_same(applied(images, device, blur=[9.0])[0], TF.gaussian_blur(images[0] / 255, [11, 1], 9.0))


def test_low_resolution(device):
    images, scales = photos(4, 21, 34), [0.01, 0.23, 0.7, 1.0]

    def lowered(image, scale):
        return TF.resize(TF.resize(image, [max(1, int(scale * side)) for side in (21, 34)]), [21, 34])

    assert_same(applied(images, device, resolution=scales), each(lowered, images, scales))


def test_crop_and_pad_keeps_its_box_in_place(device):
    images = photos(1)
    assert_same(
        applied(images, device, keep=[[2.0, 3, 11, 9]]), F.pad(images[..., 3:9, 2:11] / 255, (2, 7, 3, 4))
    )


def test_vertical_flip(device):
    images = photos(2).to(device)
    assert_close(Augment(vertical_flip=1)(images), TF.vflip(images) / 255)


def assert_same_inside(result, image, warp):
    """torchvision fades into black at the image's edge, where ours is sharp."""
    inside = warp(torch.ones(3, 21, 34)) > 0.9999
    assert inside.float().mean() > 0.4
    assert_same(result[inside], warp(image / 255)[inside])


def test_shear(device):
    image, (x, y) = photo(21, 34), torch.tensor([[17.0], [-9.0]]).deg2rad()
    result = applied(image[None], device, homography=homographies.shears(x, y, (21, 34)))[0]
    assert_same_inside(result, image, lambda x: TF.affine(x, 0, [0, 0], 1, [17, -9], BILINEAR))


def test_perspective(device):
    image, inwards = photo(21, 34), torch.tensor([[3, 6, 1, 4], [2, 0, 4, 3]]) / torch.tensor([[34], [21]])
    result = applied(image[None], device, homography=homographies.perspectives(inwards[..., None], (21, 34)))[
        0
    ]
    corners, moved = [[0, 0], [34, 0], [34, 21], [0, 21]], [[3, 2], [28, 0], [33, 17], [4, 18]]
    assert_same_inside(result, image, lambda x: TF.perspective(x, corners, moved))


@grey_and_rgb
@pytest.mark.parametrize("name", OPS)
def test_a_policys_op(device, name, channels):
    policy, images = v2.TrivialAugmentWide(interpolation=BILINEAR), photos(3, 29, 34, channels)
    magnitudes_of, is_signed = policy._AUGMENTATION_SPACE[name]
    magnitudes = magnitudes_of(31, 29, 34)
    magnitudes = torch.zeros(3) if magnitudes is None else magnitudes[[4, 12, 30]].float()
    magnitudes[1] *= -1 if is_signed else 1
    images[0, 0] = 77  # a channel with nothing to stretch

    result = applied(images, device, policy=[[[OPS.index(name), m]] for m in magnitudes.tolist()])
    for ours, image, magnitude in zip(result, images, magnitudes.tolist(), strict=True):
        theirs = policy._apply_image_or_video_transform(image, name, magnitude, BILINEAR, policy._fill)
        limit = (
            2 if name in ("Color", "Contrast", "Sharpness") else 1
        )  # torchvision rounds down, twice in these
        assert (ours * 255 - theirs).abs().max() <= limit + 1e-3


def test_a_policys_second_op_sees_the_firsts_result(device):
    images = photos(1, 29, 34)
    result = applied(images, device, policy=[[[OPS.index("TranslateX"), 5.7], [OPS.index("Equalize"), 0]]])
    assert_same(result, TF.equalize(F.pad(images, (5, -5))) / 255)


@pytest.mark.parametrize("policy", ["trivial", "rand"])
def test_policies_draw_torchvisions_ops_and_magnitudes(policy):
    theirs = {"trivial": v2.TrivialAugmentWide, "rand": v2.RandAugment}[policy]._AUGMENTATION_SPACE
    drawn = Augment(policy=policy).sample(torch.empty(1, 3, 40, 60).expand(20_000, -1, -1, -1)).policy
    assert drawn.shape[1] == {"trivial": 1, "rand": 2}[policy] and tuple(theirs) == OPS
    for number, (name, (magnitudes_of, is_signed)) in enumerate(theirs.items()):
        ours, magnitudes = drawn[..., 1][drawn[..., 0] == number], magnitudes_of(31, 40, 60)
        assert len(ours) == pytest.approx(drawn[..., 0].numel() / 14, rel=0.1)
        if magnitudes is not None:
            magnitudes = magnitudes if policy == "trivial" else magnitudes[9:10]
            expected = torch.cat([magnitudes, -magnitudes] if is_signed else [magnitudes]).float().unique()
            assert_close((ours.round() if name == "Posterize" else ours).unique(), expected)


def test_draws_have_the_stated_distributions():
    chances = {"grayscale": 0.2, "blur": 0.3, "solarize": 0.1, "low_resolution": 0.4, "vertical_flip": 0.6}
    augment = Augment(brightness=1.5, contrast=0.4, hue=0.1, jitter_probability=0.8, crop_pad=0.25, **chances)
    params = augment.sample(torch.empty(1, 3, 8, 9).expand(20_000, -1, -1, -1))
    happened = [params.grayscale, params.blur > 0, params.solarize == 0.5, params.resolution < 1]
    happened += [params.homography[:, 1, 1] < 0, params.hue != 0, params.keep[:, 0] > 0]
    assert [x.float().mean() for x in happened] == pytest.approx([*chances.values(), 0.8, 0.25], abs=0.015)
    assert torch.equal(params.hue != 0, params.contrast != 1) and params.saturation is None
    ranges = [bound for x in (params.brightness, params.contrast, params.hue) for bound in x.aminmax()]
    assert ranges == pytest.approx([0, 2.5, 0.6, 1.4, -0.1, 0.1], abs=0.005)
    assert len(params.order.argsort(1).unique(dim=0)) == 24


EVERYTHING = {
    **dict.fromkeys(["shear", "vertical_flip", "crop_pad", "low_resolution", "mixup", "cutmix"], 1),
    **dict.fromkeys(["perspective", "brightness", "contrast", "saturation", "hue", "blur", "solarize"], 0.5),
    **{"grayscale": 0.5, "policy": "rand"},
}


@pytest.mark.parametrize("name", EVERYTHING)
def test_each_setting_acts_alone(name):
    images = photos(16)
    assert (Augment(**{name: EVERYTHING[name]})(images) - images / 255).abs().max() > 0.01


def test_undistorted_images_get_none_of_it(device):
    images = photos(2, 7, 9).to(device)
    assert_same(Augment(probability=0, **EVERYTHING)(images), images / 255)


@pytest.mark.parametrize("count", [0, 2])
def test_the_plain_path_neither_reads_the_device_nor_sends_it_an_index(count, monkeypatch):
    """Both wait for a GPU. The meta device takes a GPU's branches, and has no values to read."""

    class NoListsAsIndices(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.__getitem__:
                assert list not in map(type, args[1] if isinstance(args[1], tuple) else args[1:])
            return function(*args, **kwargs or {})

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no meta device
    augment = Augment(size=6, crop_area=(0.2, 1), erase=0.5, probability=0.9, **EVERYTHING)
    with NoListsAsIndices():
        assert augment(torch.empty(count, 3, 7, 9, device="meta")).shape == (count, 3, 6, 6)


def test_the_default_dtype_of_true_half_precision_changes_nothing():
    images = photos(2, 3, 300)  # bfloat16 has no 200.5
    expected = Augment(seed=0, **EVERYTHING)(images)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(Augment(seed=0, **EVERYTHING)(images), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_new_steps_leave_the_others_draws_alone():
    settings = {"degrees": 9, "crop_area": (0.2, 1), "erase": 0.5, "elastic_amplitude": 1, "probability": 0.7}
    before, after = (Augment(seed=1, **settings, **more).sample(photos(5)) for more in ({}, EVERYTHING))
    assert all(torch.equal(x, getattr(after, name)) for name, x in vars(before).items() if x is not None)


def test_normalising_and_erasing_come_last(device):
    images = photos(2).to(device).contiguous(memory_format=torch.channels_last)
    settings = {"contrast": 0.5, "blur": 1, "erase": 1, "seed": 0}
    result, plain = Augment(mean=(0.2, 0.4, 0.6), std=0.5, **settings)(images), Augment(**settings)(images)
    mean = torch.tensor([0.2, 0.4, 0.6], device=device)[:, None, None]
    assert_same(result, ((plain - mean) / 0.5).where(plain != 0, 0))
    assert (plain == 0).any() and result.is_contiguous(memory_format=torch.channels_last)


def test_points_and_boxes_follow_shear_perspective_and_flips(device):
    settings = {"perspective": 0.4, "perspective_probability": 1, "vertical_flip": 0.5, "flip": 0.5}
    augment = Augment(shear=12, degrees=10, elastic_amplitude=2, elastic_radius=4, **settings)
    y, x = torch.meshgrid(torch.arange(30.0), torch.arange(40.0), indexing="ij")
    positions = (torch.stack([x, y]) + 0.5).expand(4, -1, -1, -1).to(device)
    params = augment.sample(positions)
    shown_at_center = augment(positions, params)[:, :, 14, 22]
    moved = augment.move_points(shown_at_center, params, (30, 40)).cpu()
    assert_close(moved, torch.tensor([[22.5, 14.5]] * 4), atol=0.01, rtol=0)

    masks = torch.zeros(4, 30, 40, dtype=torch.bool, device=device)
    masks[:, 8:20, 10:28] = True
    boxes = augment.move_boxes(torch.tensor([[10.0, 8, 28, 20]] * 4, device=device), params, (30, 40))
    for box, mask in zip(boxes, augment.move_masks(masks, params), strict=True):
        places = mask.nonzero().flip(1)
        assert_close(box, torch.cat([places.amin(0), places.amax(0) + 1]).float(), atol=1.5, rtol=0)


@pytest.mark.parametrize(("flip", "vertical_flip"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_left_and_right_points_change_places_in_a_mirror_image(flip, vertical_flip):
    augment, points = Augment(flip=flip, vertical_flip=vertical_flip), torch.rand(2, 4, 3, 3)
    params = augment.sample(photos(2))
    expected = augment.move_points(points, params, (13, 18))[
        :, :, [2, 1, 0] if flip != vertical_flip else [0, 1, 2]
    ]
    assert_close(augment.move_points(points, params, (13, 18), flip_pairs=[(0, 2)]), expected)
    assert_close(augment.move_points(list(points), params, (13, 18), flip_pairs=[(0, 2)]), list(expected))
    with pytest.raises(ValueError, match="from 0 to 2"):
        augment.move_points(points, params, (13, 18), flip_pairs=[(0, 3)])


@pytest.mark.parametrize("settings", [{"policy": "trivial"}, {"mixup": 1}])
def test_annotations_cannot_follow_a_policy_or_mixing(settings):
    augment = Augment(**settings)
    with pytest.raises(ValueError, match="boxes cannot follow"):
        augment.move_boxes(torch.zeros(2, 4), augment.sample(photos(2)), (13, 18))


def test_colours_need_grey_or_rgb():
    with pytest.raises(ValueError, match="hue takes grey or RGB images, but these have 4"):
        Augment(hue=0.1)(photos(2, channels=4))


@pytest.mark.parametrize(
    "settings",
    [
        {"hue": 0.6},
        {"policy": "auto"},
        {"fit": "cover"},
        {"views": 0},
        {"blur": 2},
        {"shear": 90},
        {"resize": True, "fit": "pad"},
        {"crop_fraction": 0.9, "fit": "pad"},
        {"policy_magnitude": 31},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Augment(**settings)
