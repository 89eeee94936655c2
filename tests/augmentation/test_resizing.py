"""Lists of any sizes, encoded files, antialiasing and the three fits, against torchvision."""

import io
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import v2

from fulgurite import Augment, functional
from fulgurite.data import EncodedImages

from ..support import needs_gpu, scattered
from .samples import photo, photos

SIZES = [(37, 53), (61, 20), (12, 16), (5, 7), (1, 40), (130, 97)]


def ragged(device, sizes=SIZES):
    return [torch.randint(256, (3, *size), dtype=torch.uint8).to(device) for size in sizes]


def encoded(image, kind="PNG"):
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_stretching_is_torchvisions_antialiased_resize(device):
    images = ragged(device)
    expected = torch.stack([v2.Resize((12, 16))(image.cpu() / 255) for image in images])
    assert_close(Augment(size=(12, 16), resize=True)(images).cpu(), expected, atol=1e-4, rtol=0)
    stacked = Augment(size=(12, 16), resize=True)(images[0][None].half() / 255).cpu()
    assert_close(stacked.float(), expected[:1], atol=2e-3, rtol=0)


def test_without_antialiasing_it_is_the_plain_bilinear_resize(device):
    images = ragged(device)
    expected = torch.stack([v2.Resize((12, 16), antialias=False)(image.cpu() / 255) for image in images])
    assert_close(
        Augment(size=(12, 16), resize=True, antialias=False)(images).cpu(), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("shorter", "fraction"), [(14, 1), (16, 0.875), (17, 14 / 17)])
def test_evaluation_is_torchvisions_resize_and_center_crop(device, shorter, fraction):
    images = ragged(device, [(37, 53), (41, 31), (14, 14), (9, 8), (33, 35)])
    pipeline = v2.Compose([v2.Resize(shorter), v2.CenterCrop(14)])
    augment = Augment(size=14, crop_area=(0.1, 1), flip=1, crop_fraction=fraction).eval()
    floats = [image / 255 for image in images]
    assert_close(augment(floats).cpu(), torch.stack([pipeline(x.cpu()) for x in floats]), atol=1e-4, rtol=0)
    pillows = torch.stack([v2.functional.pil_to_tensor(pipeline(v2.ToPILImage()(x.cpu()))) for x in images])
    levels_off = (augment(images).cpu() * 255 - pillows).abs()
    assert levels_off.max() < 1.001 and (levels_off > 1e-3).float().mean() < 0.02


def test_letterboxing_and_its_boxes(device):
    augment, images = Augment(size=(12, 16), fit="pad"), ragged(device, [(20, 64), (48, 20)])
    wide = F.pad(v2.Resize((5, 16))(images[0].cpu() / 255), (0, 0, 4, 3))
    tall = F.pad(v2.Resize((12, 5))(images[1].cpu() / 255), (6, 5, 0, 0))
    params = augment.sample(images)
    assert_close(augment(images, params).cpu(), torch.stack([wide, tall]), atol=1e-4, rtol=0)
    whole = torch.tensor([[0.0, 0, 64, 20], [0, 0, 20, 48]], device=device)
    assert_close(augment.move_boxes(whole, params).cpu(), torch.tensor([[0.0, 4, 16, 9], [6, 0, 11, 12]]))


def test_a_crop_is_within_a_level_of_torchvisions(device):
    image, augment = photo(150, 200), Augment(size=(20, 24), crop_area=(0.1, 1))
    window = torch.tensor([[30.0, 11, 190, 131]], device=device)
    result = augment([image.to(device)], replace(augment.sample([image.to(device)]), window=window))[0].cpu()
    expected = v2.functional.resized_crop(image, 11, 30, 120, 160, [20, 24])
    assert (result * 255 - expected).abs().mean() < 0.5


def test_a_rotated_crop_is_antialiased_too(device):
    board = ((torch.arange(60)[:, None] + torch.arange(90)) % 2).float()[None, None].to(device)
    settings = {"size": (9, 13), "resize": True, "degrees": 30, "padding": "reflect", "seed": 0}
    assert (Augment(**settings)(board) - 0.5).abs().max() < 0.02
    assert (Augment(**settings, antialias=False)(board) - 0.5).abs().max() > 0.3


@pytest.mark.parametrize("padding", ["zeros", "edge", "reflect"])
def test_a_list_with_any_strides_is_as_its_images_alone(device, padding, monkeypatch):
    images = ragged(device, [(23, 31), (8, 9), (30, 11)])
    images[1:] = scattered(images[1]), images[2].mT
    distortions = {"degrees": 40, "flip": 0.5, "shear": 10, "elastic_amplitude": 3, "color_ramp": 0.01}
    augment = Augment(size=(9, 12), crop_area=(0.3, 1), padding=padding, **distortions)
    params = augment.sample(images)
    result = functional.augment(images, params, size=(9, 12), padding=padding)
    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    for index, image in enumerate(images):
        own = {name: x[index : index + 1] for name, x in vars(params).items() if x is not None}
        assert_close(result[index], augment(image[None], type(params)(**own))[0], atol=2e-4, rtol=0)


def test_crops_fit_each_image_of_a_list(device):
    sizes = torch.tensor([[30, 90], [80, 40]]).repeat(200, 1)
    images = [torch.empty(1, *size, device=device) for size in sizes.tolist()]
    window = Augment(size=8, crop_area=(0.1, 0.2)).sample(images).window.cpu()
    width, height = (window[:, 2:] - window[:, :2]).T
    assert (window[:, :2] >= 0).all() and (window[:, 2:] <= sizes.flip(1) + 1e-3).all()
    for values, least, most in [(width * height / sizes.prod(1), 0.1, 0.2), (width / height, 3 / 4, 4 / 3)]:
        assert [values.min(), values.max()] == pytest.approx([least, most], rel=0.03)


def test_without_a_size_each_image_keeps_its_own(device):
    images = ragged(device, SIZES[2:4])
    assert_close(Augment(flip=1)(images), [image.flip(2) / 255 for image in images])
    with pytest.raises(ValueError, match="needs Augment's size"):
        Augment().sample(images)


def test_files_give_what_their_pixels_give(device):
    images = [photo(20, 31), photo(17, 9)]
    files = [encoded(images[0]), torch.frombuffer(bytearray(encoded(images[1])), dtype=torch.uint8)]
    settings = {"size": 8, "crop_area": (0.3, 1), "contrast": 0.4, "mixup": 1, "seed": 3}
    result = Augment(**settings)(files)
    assert_close(result, Augment(**settings)([image.to(device) for image in images]))
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_views_come_from_one_decoding_in_parts(device, monkeypatch):
    files = EncodedImages.of([encoded(photo(20, 9 + index), "JPEG") for index in range(3)])
    settings = {"size": 8, "crop_area": (0.3, 1), "cutmix": 1, "views": 2, "seed": 3}
    whole, images = Augment(**settings)(files), files.decode()
    parts = iter([images[:2], images[2:]])
    monkeypatch.setattr(EncodedImages, "chunks", lambda _: parts)
    assert_close(Augment(**settings)(files), whole)
    assert len(whole) == 2 and not torch.equal(*whole)


def test_a_module_saved_without_antialias_keeps_its_resize():
    augment, images = Augment(size=4, resize=True), photos(2)
    for name in ("antialias", "fit", "views", "hue"):
        delattr(augment, name)
    loaded = pickle.loads(pickle.dumps(augment))
    assert torch.equal(loaded(images), Augment(size=4, resize=True, antialias=False)(images))


@pytest.mark.parametrize(
    ("images", "words"),
    [
        ([], "empty list"),
        ([torch.zeros(3, 5, 5), torch.zeros(1, 5, 5)], r"images\[1\] is torch.float32 \[1, 5, 5\]"),
        ([torch.zeros(3, 5, 5), torch.zeros(3, 5, 5).byte()], "one dtype"),
        ([torch.zeros(3, 5, 5), torch.zeros(3, 0, 5)], r"images\[1\] must have shape"),
        ([torch.zeros(5, 5)], r"images\[0\] must have shape"),
        (["a.jpg"], r"images\[0\] must be a tensor, got str. For a path, give the file's bytes"),
    ],
)
def test_a_bad_list_is_named(images, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Augment(size=4)(images)


@needs_gpu
def test_a_list_never_waits_for_the_gpu(device):
    colors = {"contrast": 0.4, "hue": 0.1, "grayscale": 0.2, "blur": 0.5, "solarize": 0.2, "policy": "rand"}
    geometry = {"crop_area": (0.1, 1), "shear": 5, "perspective": 0.3, "vertical_flip": 0.5, "crop_pad": 0.3}
    augment = Augment(size=12, low_resolution=0.5, mixup=0.8, cutmix=1, probability=0.9, **colors, **geometry)
    images, labels = ragged(device), torch.arange(len(SIZES), device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        params = augment.sample(images)
        results = augment(images, params), augment.mix_labels(labels, params, 9), augment.eval()(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@needs_gpu
def test_a_24_megapixel_photo(device):
    image = photo(4000, 6000)
    expected = v2.CenterCrop(224)(v2.Resize(224)(image))
    assert (Augment(size=224)([image.to(device)])[0].cpu() * 255 - expected).abs().mean() < 0.5
