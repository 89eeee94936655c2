"""Scale photos and pad their proposals into batches. Of annotated boxes, only drawn ones come this way."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..system.signals import block_signals_in_worker
from .decoding import Decoder, Jpegs, Sizes
from .model.regions import Regions, Tags
from .photos import Photo

_PADDING = (0, 0, 1, 1, 1, -1)  # the whole image, fully confident and not drawn
_CPU = torch.device("cpu")


class View(NamedTuple):
    """A file at ``size`` = (H, W). Equal views have equal features."""

    path: Path
    size: tuple[int, int]
    mirrored: bool
    student: bool = False


class ViewCache(dict[View, Tensor]):
    """The first stage's features and the student's pixels, in so many bytes. The first to come stay."""

    def __init__(self, room: float = 0) -> None:
        self._free = room

    def keep(self, view: View, value: Tensor) -> None:
        if view not in self and value.nbytes <= self._free:
            self[view] = value.clone()
            self._free -= value.nbytes

    def drop_features(self) -> None:
        self._free += sum(self.pop(view).nbytes for view in list(self) if not view.student)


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
    """The photos of a ``BatchRequest``, with their proposals and tags.

    Attributes:
        pixels: The images that ``sizes`` lists, one after another: uint8 RGB, not mirrored.
        regions: The proposals, not mirrored.
        failures: Why each unreadable file is. It stands in the batch as a black image without tags.
        jpegs: The last files of ``sizes``, if they are still encoded. ``to`` adds them to ``pixels``.
    """

    indices: list[int]
    rounds: list[list[View]]
    epoch: int
    sizes: Sizes
    pixels: Tensor
    regions: Regions
    tags: Tags
    failures: dict[str, str]
    jpegs: Jpegs | None = None

    @property
    def is_students(self) -> bool:
        return self.rounds[0][0].student

    def to(self, device: torch.device) -> "Batch":
        def moved(parts: Iterable[Any]) -> list[Any]:
            options: dict[str, Any] = {"device": device, "non_blocking": device.type == "cuda"}
            return [x.to(**options) if isinstance(x, Tensor) else x for x in parts]

        regions, tags = Regions(*moved(self.regions)), Tags(*moved(self.tags))
        (pixels,) = moved([self.pixels])
        if self.jpegs:
            pixels = torch.cat([pixels, *moved(x.permute(1, 2, 0).flatten() for x in self.jpegs.resized())])
        return self._replace(pixels=pixels, regions=regions, tags=tags, jpegs=None)

    def images(self) -> dict[tuple[Path, tuple[int, int]], Tensor]:
        """Split ``pixels`` into a ``[1, 3, H, W]`` for each file and size."""
        keys = [(path, size) for path, sizes in self.sizes.items() for size in sizes]
        parts = self.pixels.split([3 * height * width for _, (height, width) in keys])
        return {key: x.view(1, *key[1], 3).permute(0, 3, 1, 2) for key, x in zip(keys, parts, strict=True)}


@dataclass(frozen=True)
class PhotoReader:
    """Loads batches of ``photos``.

    Attributes:
        proposals: Each photo's in its own pixels, ``[R, 4]``, or ``[R, 5]`` with their confidence.
        cached_views: Views that are at hand, so that they need no decoding.
        device: That the batches are for. A GPU decodes their plain JPEGs.
        needs_pixels: The first stage's are decoded even so.
        training: A photo also gets its drawn boxes or, if it has no box at all, one of its own size.
    """

    photos: Sequence[Photo]
    proposals: Sequence[np.ndarray] | None
    num_classes: int
    cached_views: Container[View] = ()
    workers: int = 0
    device: torch.device = _CPU
    needs_pixels: bool = False
    training: bool = False

    def read(self, requests: Sequence[BatchRequest]) -> Iterator[Batch]:
        needed = [self._sizes_needed(request) for request in requests]
        decoded = DataLoader(
            Decoder(self.device),
            batch_size=None,
            sampler=needed,
            num_workers=min(self.workers, sum(map(bool, needed)) // 2),
            worker_init_fn=block_signals_in_worker,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # leaves the global random state alone
        )
        for request, own, (order, pixels, jpegs, failures) in zip(requests, needed, decoded, strict=True):
            sizes = {path: own[path] for path in order}
            labels = torch.zeros(len(request.indices), self.num_classes)
            for row, index in zip(labels, request.indices, strict=True):
                row[list(self.photos[index].tags)] = float(str(self.photos[index].path) not in failures)
            yield Batch(*request, sizes, pixels, self._regions(request), Tags.of(labels), failures, jpegs)

    def _sizes_needed(self, request: BatchRequest) -> Sizes:
        sizes: Sizes = {}
        for view in (view for views in request.rounds for view in views):
            is_at_hand = view in self.cached_views and (view.student or not self.needs_pixels)
            if not is_at_hand and view.size not in sizes.setdefault(view.path, []):
                sizes[view.path].append(view.size)
        return sizes

    def _regions(self, request: BatchRequest) -> Regions:
        listed = None if request.rounds[0][0].student else self.proposals
        proposals = [np.zeros((0, 4)) if listed is None else listed[index] for index in request.indices]
        photos = [self.photos[index] for index in request.indices]
        tables = [self._table(photo, own) for photo, own in zip(photos, proposals, strict=True)]
        real = list(map(len, tables))
        counts = [max(1, count) for count in real]
        padded = np.tile(np.array(_PADDING, np.float32), (len(tables), max(counts), 1))
        for row, table in zip(padded, tables, strict=True):
            row[: len(table)] = table
        valid = np.arange(max(counts)) < np.array(counts if self.training else real)[:, None]
        boxes, confidence, drawn = (x.contiguous() for x in torch.from_numpy(padded).split([4, 1, 1], 2))
        most_drawn = int((drawn >= 0).sum(1).max())
        return Regions(
            boxes,
            torch.from_numpy(valid),
            counts,
            confidence[..., 0] if any(own.shape[1] > 4 for own in proposals) else None,
            drawn[:, :most_drawn, 0].long() if most_drawn else None,
        )

    def _table(self, photo: Photo, proposals: np.ndarray) -> np.ndarray:
        """Rows of a box as fractions, its confidence, and the class that it was drawn for."""
        table = np.tile(np.array(_PADDING, np.float32), (len(proposals), 1))
        table[:, : proposals.shape[1]] = proposals
        if self.training and (drawn := photo.drawn):
            rows = np.column_stack([drawn.boxes, np.ones(len(drawn.boxes)), drawn.labels])
            table = np.concatenate([rows[~drawn.difficult], table], dtype=np.float32)
        table[:, :4] /= np.array(photo.size[::-1] * 2, np.float32)
        return table
