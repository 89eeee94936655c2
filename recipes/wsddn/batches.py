"""Scale photos and pad their proposals into batches. The annotated boxes never come this way."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..data.images.decode import UnreadableImageError, decode_upright
from ..system.signals import block_signals_in_worker
from .model.regions import Regions, Tags
from .photos import Photo

_WHOLE_IMAGE = (0, 0, 1, 1)

Sizes = dict[Path, list[tuple[int, int]]]


class View(NamedTuple):
    """A file at ``size`` = (H, W). Equal views have equal features."""

    path: Path
    size: tuple[int, int]
    mirrored: bool


@dataclass(frozen=True)
class Scales:
    """Brings a photo's shorter side to one of ``sides``, or less if the longer would pass ``longest``.

    Sides are rounded to twice the backbone's ``stride``. Photos of like shape then get the same size, and
    go through the backbone together without padding.
    """

    sides: Sequence[int]
    longest: int
    stride: int

    def view(self, photo: Photo, side: int, mirrored: bool) -> View:
        zoom, step = min(side / min(photo.size), self.longest / max(photo.size)), 2 * self.stride
        height, width = (max(1, round(length * zoom / step)) * step for length in photo.size)
        return View(photo.path, (height, width), mirrored)


class BatchRequest(NamedTuple):
    """Which photos to load, in one or more rounds of a view each. ``epoch`` seeds their augmentation."""

    indices: list[int]
    rounds: list[list[View]]
    epoch: int = 0


class Batch(NamedTuple):
    """The decoded photos of a ``BatchRequest``, with their proposals and tags.

    Attributes:
        pixels: The images that ``sizes`` lists, one after another: uint8 RGB, not mirrored.
        regions: The proposals, not mirrored.
        failures: Why each unreadable file is. It stands in the batch as a black image without tags.
    """

    indices: list[int]
    rounds: list[list[View]]
    epoch: int
    sizes: Sizes
    pixels: Tensor
    regions: Regions
    tags: Tags
    failures: dict[str, str]

    def to(self, device: torch.device) -> "Batch":
        pixels, boxes, valid, *tags = (
            x.to(device, non_blocking=device.type == "cuda")
            for x in (self.pixels, *self.regions[:2], *self.tags)
        )
        return self._replace(
            pixels=pixels, regions=Regions(boxes, valid, self.regions.counts), tags=Tags(*tags)
        )

    def images(self) -> dict[tuple[Path, tuple[int, int]], Tensor]:
        """Split ``pixels`` into a ``[1, 3, H, W]`` for each file and size."""
        keys = [(path, size) for path, sizes in self.sizes.items() for size in sizes]
        parts = self.pixels.split([3 * height * width for _, (height, width) in keys])
        return {key: x.view(1, *key[1], 3).permute(0, 3, 1, 2) for key, x in zip(keys, parts, strict=True)}


@dataclass(frozen=True)
class PhotoReader:
    """Loads batches of ``photos``, each of which has its ``proposals`` in its own pixels.

    Attributes:
        cached_views: Views whose features are at hand, so that their pixels are not needed.
        whole_image_fallback: A photo without proposals gets one of its own size, so that its tags train.
    """

    photos: Sequence[Photo]
    proposals: Sequence[np.ndarray]
    num_classes: int
    cached_views: Container[View] = ()
    workers: int = 0
    pin: bool = False
    whole_image_fallback: bool = False

    def read(self, requests: Sequence[BatchRequest]) -> Iterator[Batch]:
        needed = [self._sizes_needed(request) for request in requests]
        decoded = DataLoader(
            _Decoder(),
            batch_size=None,
            sampler=needed,
            num_workers=min(self.workers, sum(map(bool, needed)) // 2),
            worker_init_fn=block_signals_in_worker,
            pin_memory=self.pin,
            generator=torch.Generator(),  # leaves the global random state alone
        )
        for request, sizes, (pixels, failures) in zip(requests, needed, decoded, strict=True):
            labels = torch.zeros(len(request.indices), self.num_classes)
            for row, index in zip(labels, request.indices, strict=True):
                row[list(self.photos[index].tags)] = float(str(self.photos[index].path) not in failures)
            yield Batch(*request, sizes, pixels, self._regions(request.indices), Tags.of(labels), failures)

    def _sizes_needed(self, request: BatchRequest) -> Sizes:
        sizes: Sizes = {}
        for view in (view for views in request.rounds for view in views if view not in self.cached_views):
            if view.size not in sizes.setdefault(view.path, []):
                sizes[view.path].append(view.size)
        return sizes

    def _regions(self, indices: Sequence[int]) -> Regions:
        real = [len(self.proposals[index]) for index in indices]
        counts = [max(1, count) for count in real]
        boxes = np.tile(np.array(_WHOLE_IMAGE, np.float32), (len(indices), max(counts), 1))
        for row, index in zip(boxes, indices, strict=True):
            own = self.proposals[index]
            row[: len(own)] = own / np.array(self.photos[index].size[::-1] * 2, np.float32)
        valid = np.arange(max(counts)) < np.array(counts if self.whole_image_fallback else real)[:, None]
        return Regions(torch.from_numpy(boxes), torch.from_numpy(valid), counts)


class _Decoder(Dataset):
    """Decodes and resizes photos. It has no state, so a worker's memory does not grow with the set."""

    def __getitem__(self, sizes_of: Sizes) -> tuple[Tensor, dict[str, str]]:
        parts, failures = [np.empty(0, np.uint8)], {}
        for path, sizes in sizes_of.items():
            try:
                image = decode_upright(str(path), max(sizes))
            except UnreadableImageError as error:
                image, failures[str(path)] = Image.new("RGB", (1, 1)), str(error)
            parts += [
                np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)).ravel() for size in sizes
            ]
        return torch.from_numpy(np.concatenate(parts)), failures
