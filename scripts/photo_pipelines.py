"""The ways from photos to a training batch that bench_photos.py compares. Each gives 16-bit floats."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from PIL import Image
from timing import DEVICE, ON_GPU, Step
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import InterpolationMode, v2

from fulgurite import Augment
from fulgurite.data import ImageFileDataset, collate_files

CLASSES = 1000
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
ERASE = 0.25

Batches = Iterator[object]
normalize = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)])


class PillowPhotos(Dataset):
    def __init__(self, paths: Sequence[str], transform: Callable[[Image.Image], Tensor]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index % CLASSES


def loader(dataset: Dataset, batch_size: int, workers: int, *, endless: bool = True) -> DataLoader:
    """An endless one never drains its prefetched batches into the timing, nor starts its workers again."""
    return DataLoader(
        dataset,
        batch_size,
        sampler=RandomSampler(dataset, num_samples=10**9) if endless else None,
        num_workers=workers,
        pin_memory=ON_GPU,
        collate_fn=collate_files if isinstance(dataset, ImageFileDataset) else None,
    )


def our_files(paths: Sequence[str]) -> ImageFileDataset:
    return ImageFileDataset(paths, [index % CLASSES for index in range(len(paths))])


def our_augment(side: int, *, trivial: bool) -> Augment:
    extras = {"policy": "trivial", "erase": ERASE, "cutmix": 1.0} if trivial else JITTER
    return Augment(
        size=side, crop_area=(0.08, 1), flip=0.5, mean=MEAN, std=STD, dtype=torch.bfloat16, **extras
    )


def our_step(augment: Augment, images: object, labels: Tensor) -> object:
    if not augment.mixes:
        return augment(images), labels
    params = augment.sample(images)
    return augment(images, params), augment.mix_labels(labels, params, CLASSES)


def ours_from_files(paths: Sequence[str], batch_size: int, workers: int, side: int, trivial: bool) -> Batches:
    augment = our_augment(side, trivial=trivial)
    for images, labels in loader(our_files(paths), batch_size, workers):
        yield our_step(augment, images, labels.to(DEVICE, non_blocking=True))


def ours_from_pixels(images: list[Tensor], side: int, trivial: bool) -> Step:
    labels = torch.arange(len(images), device=DEVICE) % CLASSES
    return partial(our_step, our_augment(side, trivial=trivial), images, labels)


def torchvision_transform(side: int, *, trivial: bool) -> v2.Compose:
    policy = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)
    return v2.Compose(
        [
            v2.RandomResizedCrop(side),
            v2.RandomHorizontalFlip(),
            policy if trivial else v2.ColorJitter(**JITTER),
            v2.PILToTensor(),
            *([v2.RandomErasing(ERASE)] if trivial else []),
        ]
    )


def pillow_from_files(
    paths: Sequence[str], batch_size: int, workers: int, side: int, trivial: bool
) -> Batches:
    """The workers send uint8, and the GPU normalises and mixes, which spares them the most."""
    cutmix = v2.CutMix(num_classes=CLASSES)
    for batch in loader(
        PillowPhotos(paths, torchvision_transform(side, trivial=trivial)), batch_size, workers
    ):
        images, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        images = normalize(images).bfloat16()
        yield cutmix(images, labels) if trivial else (images, labels)


def torchvision_from_pixels(images: list[Tensor], side: int) -> Step:
    transform = torchvision_transform(side, trivial=False)
    return lambda: normalize(torch.stack([transform(image) for image in images])).bfloat16()


def kornia_from_pixels(images: list[Tensor], side: int, period: int, masks_on_gpu: bool) -> Batches:
    """Less work than the others do: Kornia needs one size, so it gets images that are already shrunk.

    It also draws one of TrivialAugment's operations for the whole batch. The draws repeat after ``period``
    batches, so that a warm-up meets every operation that is timed. CutMix makes its masks where its
    ``beta`` is, which by default is the host.
    """
    from kornia import augmentation

    batch = torch.stack([v2.functional.resize(image, [side * 8 // 7] * 2) for image in images])
    labels = torch.arange(len(images), device=DEVICE) % CLASSES
    pipeline = torch.nn.Sequential(
        augmentation.RandomResizedCrop((side, side), cropping_mode="resample"),
        augmentation.RandomHorizontalFlip(),
        augmentation.auto.TrivialAugment(),
        augmentation.Normalize(MEAN, STD),
        augmentation.RandomErasing(p=ERASE),
    )
    beta = torch.tensor(1.0, device=DEVICE if masks_on_gpu else "cpu")
    cutmix = augmentation.RandomCutMixV2(beta=beta, data_keys=["input", "class"], use_correct_lambda=True)
    for seed in itertools.cycle(range(period)):
        torch.manual_seed(seed)
        with torch.no_grad():
            mixed, pairs = cutmix(pipeline(batch / 255), labels)
        yield mixed.bfloat16(), pairs
