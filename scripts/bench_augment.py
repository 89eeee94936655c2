"""Augmentation of uint8 batches to bfloat16, draws included: ``python scripts/bench_augment.py``."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from harness import open_benchmark, parse_options, shared_options
from timing import DEVICE, Step
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from fulgurite import Augment

DEGREES, SHIFT, ZOOM = 15, 8, 1.1
OFFSET, GAIN, RAMP = 0.05, 0.15, 1e-3
AMPLITUDE, RADIUS = 5.0, 4
ALPHA = 2 * math.sqrt(3) * AMPLITUDE * RADIUS  # the libraries' strength for a field that moves pixels as far


def stock_augment(images: Tensor, elastic: bool) -> Tensor:
    """The same distortions as one would write them with ``grid_sample``."""
    (count, channels, height, width), device = images.shape, images.device
    rows = torch.arange(height, device=device)[:, None] - height / 2
    columns = torch.arange(width, device=device) - width / 2
    offset, gain, row_ramp, column_ramp = torch.randn(4, count, channels, 1, 1, device=device)
    colored = (
        images / 255 * (1 + GAIN * gain) + OFFSET * offset + RAMP * (row_ramp * rows + column_ramp * columns)
    )

    angle, shift_x, shift_y, zoom_x, zoom_y, side = torch.rand(6, count, 1, 1, device=device) * 2 - 1
    angle = angle * math.radians(DEGREES)
    p = (side.sign() * columns - SHIFT * shift_x) / (1 + (ZOOM - 1) * zoom_x)
    q = (rows - SHIFT * shift_y) / (1 + (ZOOM - 1) * zoom_y)
    u, v = p * angle.cos() + q * angle.sin(), q * angle.cos() - p * angle.sin()
    if elastic:
        window = (-0.5 * (torch.arange(-3 * RADIUS, 3 * RADIUS + 1, device=device) / RADIUS) ** 2).softmax(0)
        field = AMPLITUDE * RADIUS * torch.randn(2 * count, 1, height, width, device=device)
        for shape in ((1, 1, -1, 1), (1, 1, 1, -1)):
            field = F.conv2d(field, window.view(shape), padding="same")
        u, v = u + field[:count, 0], v + field[count:, 0]
    warped = F.grid_sample(colored, torch.stack([2 * u / width, 2 * v / height], 3), align_corners=False)
    return (2 * warped - 1).bfloat16()


def stock(images: Tensor, elastic: bool, *, compiled: bool) -> Step:
    return partial(
        torch.compile(stock_augment, dynamic=False) if compiled else stock_augment, images, elastic
    )


def with_kornia(images: Tensor, elastic: bool, *, noise_on_device: bool = False) -> Step:
    """Kornia draws on the host, even the elastic noise, unless that module is moved to the device."""
    from kornia import augmentation

    side, window = images.shape[-1], 6 * RADIUS + 1
    field = augmentation.RandomElasticTransform((window, window), (RADIUS, RADIUS), (ALPHA / side,) * 2, p=1)
    pipeline = torch.nn.Sequential(
        augmentation.ColorJiggle(brightness=OFFSET, contrast=GAIN, p=1),
        augmentation.RandomAffine(DEGREES, translate=(SHIFT / side,) * 2, scale=(1 / ZOOM, ZOOM), p=1),
        *([field] if elastic else []),
        augmentation.RandomHorizontalFlip(p=0.5),
        augmentation.Normalize(mean=0.5, std=0.5),
    )
    if noise_on_device:
        field.to(images.device)
    return lambda: pipeline(images / 255).bfloat16()


def with_torchvision(images: Tensor, elastic: bool) -> Step:
    """Less work than the others do: all images of the batch get the same draw."""
    shift = (SHIFT / images.shape[-1],) * 2
    pipeline = v2.Compose(
        [
            v2.ToDtype(torch.float32, scale=True),
            v2.ColorJitter(brightness=OFFSET, contrast=GAIN),
            v2.RandomAffine(DEGREES, shift, (1 / ZOOM, ZOOM), interpolation=InterpolationMode.BILINEAR),
            *([v2.ElasticTransform(ALPHA, RADIUS)] if elastic else []),
            v2.RandomHorizontalFlip(p=0.5),
            v2.Normalize(mean=[0.5], std=[0.5], inplace=True),
        ]
    )
    return lambda: pipeline(images).bfloat16()


def ours(images: Tensor, elastic: bool) -> Step:
    augment = Augment(
        degrees=DEGREES,
        max_shift=SHIFT,
        max_zoom=ZOOM,
        flip=0.5,
        color_offset=OFFSET,
        color_gain=GAIN,
        color_ramp=RAMP,
        elastic_amplitude=AMPLITUDE * elastic,
        elastic_radius=RADIUS,
        mean=0.5,
        std=0.5,
        dtype=torch.bfloat16,
    )
    return partial(augment, images)


def main() -> None:
    options = parse_options(shared_options(__doc__))
    with open_benchmark(options, ["torchvision", "kornia"]) as benchmark:
        for count, side in [(4, 32)] if options.toy else [(512, 112), (256, 224)]:
            images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8, device=DEVICE)
            for elastic in (False, True):
                moved = partial(with_kornia, images, elastic, noise_on_device=True)
                contenders = {
                    "Plain torch": partial(stock, images, elastic, compiled=False),
                    "Kornia": partial(with_kornia, images, elastic),
                    **({"Kornia, noise on the GPU": moved} if elastic else {}),
                    "torchvision v2, one draw": partial(with_torchvision, images, elastic),
                    "torch.compile": partial(stock, images, elastic, compiled=True),
                    "Fulgurite": partial(ours, images, elastic),
                }
                benchmark.compare(f"{'Elastic' if elastic else 'Affine'}, {count}×3×{side}²", contenders)


if __name__ == "__main__":
    main()
