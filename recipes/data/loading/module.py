"""The base DataModules: sharding and resuming, and caching or streaming labelled images."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from fulgurite._compat.lightning import completed_batches
from fulgurite.data.images.decode import UnreadableImageError

from ...errors import UserError
from ...settings import Fit
from ..sources.files import ImageFiles
from .image_sets import CachedImages, ImageSet, StreamedImages
from .loaders import BalancedBatches, DatasetLoader, ImageLoader, ShuffledBatches, ordered_batches
from .parallel import available_cores, find_unreadable, map_images
from .unreadable import UnreadableTally

log = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 16
_DECODE_CHUNK = 64


class ShardedData(LightningDataModule):
    """Shards, shuffles and resumes batches. The Trainer needs ``use_distributed_sampler=False``.

    Args:
        batch_size: Images a step on each device.
        num_workers: Decoding processes a device. None shares out the machine's cores.
        seed: Decides the order of each epoch.
    """

    def __init__(self, *, batch_size: int, num_workers: int | None, seed: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.num_workers, self.seed, self.tally = num_workers, seed, UnreadableTally()

    @property
    def unreadable(self) -> list[str]:
        """The paths skipped so far."""
        return list(self.tally.reasons)

    def skip(self, reasons: Mapping[str, str]) -> None:
        """Count these paths as unreadable."""
        self.tally.add(reasons)

    def shuffled(self, images: int) -> ShuffledBatches:
        return ShuffledBatches(images, self.batch_size, self.seed, *self.shard(), self._position)

    def shuffled_loader(self, dataset: Any, **options: Any) -> DatasetLoader:
        """Load a map-style dataset for training. ``options`` are ``DataLoader``'s, such as ``collate_fn``."""
        return DatasetLoader(dataset, self.shuffled(len(dataset)), self._loader_options() | options)

    def ordered_loader(self, dataset: Any, **options: Any) -> DatasetLoader:
        """Load a map-style dataset for validation: over all ranks, each item comes exactly once."""
        batches = ordered_batches(len(dataset), self.batch_size, *self.shard())
        return DatasetLoader(dataset, batches, self._loader_options() | options)

    def _loader_options(self) -> dict[str, Any]:
        return {"num_workers": self.workers(), "pin_memory": self.pins()}

    def workers(self, most: int = _MAX_DEFAULT_WORKERS) -> int:
        if self.num_workers is not None:
            return self.num_workers
        devices = self.trainer.num_devices if self.trainer else 1
        # srun confines each task to its own cores, which are then not to be shared out again.
        granted = min(available_cores(), int(os.environ.get("SLURM_CPUS_PER_TASK", 0)))
        has_own_cores = granted and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == self.shard()[1]
        return max(1, min(most, granted if has_own_cores else available_cores() // devices))

    def shard(self) -> tuple[int, int]:
        """This rank, and how many there are."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def pins(self) -> bool:
        return self.trainer.strategy.root_device.type == "cuda" if self.trainer else torch.cuda.is_available()

    def _position(self) -> tuple[int, int]:
        """The epoch and the batches done in it, from the batch counters.

        ``current_epoch`` will not do: it moves on when ``max_steps`` ends a run in the middle of an epoch.
        """
        if self.trainer is None or self.trainer.num_training_batches == 0:
            return 0, 0
        total, done = completed_batches(self.trainer)
        return math.ceil((total - done) / self.trainer.num_training_batches), done


@dataclass(kw_only=True, eq=False, repr=False)
class ImageData(ShardedData):
    """Caches or streams labelled images of one size.

    A recipe finds its files, sets ``tally.total`` to their number, and fills ``val_set`` and ``train_set``
    from ``load_checked`` and ``load``. The fields are the settings of their names.
    """

    root: str | None = None
    val_root: str | None = None
    dataset: ImageFiles | None = None
    val_dataset: ImageFiles | None = None
    image_size: tuple[int, int]
    fit: Fit = "stretch"
    batch_size: int
    photos_per_identity: int | None = None
    num_workers: int | None = None
    cache_gib: float = 2.0
    seed: int = 0
    train_set: ImageSet = field(init=False)
    val_set: ImageSet = field(init=False)

    def __post_init__(self) -> None:
        super().__init__(batch_size=self.batch_size, num_workers=self.num_workers, seed=self.seed)
        self.cached_bytes = 0

    @property
    def has_training_data(self) -> bool:
        """Whether the user gave any. If not, a recipe trains on its built-in set."""
        return bool(self.root or self.dataset)

    def load(self, files: ImageFiles) -> ImageSet:
        """Cache or stream training images. A streamed one is found unreadable only when its batch comes."""
        if self._fits(files):
            pixels, kept = self._cache(files)
            return CachedImages(pixels, torch.from_numpy(files.labels[kept]))
        log.info("Streaming %s images: decoded, they do not fit in data.cache_gib.", f"{len(files):,}")
        return self.stream(files)

    def stream(self, files: ImageFiles) -> StreamedImages:
        return StreamedImages(
            files, self.image_size, self.fit, torch.from_numpy(files.labels), self.tally.allowed
        )

    def load_checked(self, files: ImageFiles) -> tuple[ImageSet, list[int]]:
        """Load evaluation images, all read once now so that every rank and epoch scores the same ones.

        Returns:
            The readable images, labelled 0, 1, 2, …, and where in ``files`` each of them is.
        """
        if self._fits(files):
            pixels, kept = self._cache(files)
            return CachedImages(pixels, torch.arange(len(kept))), kept
        mask = np.ones(len(files), bool)
        for index, reason in find_unreadable(files, self.workers()):
            self.tally.add({files.path(index): reason})
            mask[index] = False
        readable, kept = files.select(mask), np.flatnonzero(mask).tolist()
        labels = torch.arange(len(kept))
        return StreamedImages(readable, self.image_size, self.fit, labels, self.tally.allowed), kept

    def check_batch_size(self) -> None:
        """Refuse a size that cannot be trained with."""
        size, photos = self.batch_size, self.photos_per_identity
        if size < 2:
            raise UserError("data.batch_size is 1, but BatchNorm cannot train on fewer than 2 images.")
        if photos and (size % photos or size == photos):
            raise UserError(
                f"data.batch_size={size} is not two or more times data.photos_per_identity={photos}.\n"
                f"Make it a multiple, such as data.batch_size={max(2, size // photos) * photos}."
            )

    def train_dataloader(self) -> ImageLoader:
        self.check_batch_size()
        return self._loader(self.train_set, self.training_batches())

    def training_batches(self) -> ShuffledBatches:
        batches = self.shuffled(len(self.train_set))
        if photos := self.photos_per_identity:
            return BalancedBatches(**vars(batches), labels=self.train_set.labels.numpy(), photos=photos)
        return batches

    def loader_of(self, indices: Sequence[int]) -> ImageLoader:
        """Load this rank's share of these training images, in order."""
        batches = ordered_batches(len(indices), self.batch_size, *self.shard())
        return self._loader(self.train_set, [[indices[place] for place in batch] for batch in batches])

    def val_dataloader(self) -> ImageLoader:
        return self.val_loader(self.val_set)

    def val_loader(self, images: ImageSet) -> ImageLoader:
        rank, ranks = self.shard()
        if len(images) < ranks:
            raise UserError(f"{len(images)} validation images cannot occupy {ranks} devices. Use fewer.")
        return self._loader(images, ordered_batches(len(images), self.batch_size, rank, ranks))

    def _fits(self, files: ImageFiles) -> bool:
        height, width = self.image_size
        return self.cached_bytes + len(files) * height * width * 3 <= self.cache_gib * 2**30

    def _cache(self, files: ImageFiles) -> tuple[Tensor, list[int]]:
        pixels = np.empty((len(files), *self.image_size, 3), np.uint8)
        kept: list[int] = []
        read, indices = partial(files.read, size=self.image_size, fit=self.fit), range(len(files))
        decoded = map_images(
            read, indices, self.workers(), "Decoding", prefetch=files.prefetch, chunk_size=_DECODE_CHUNK
        )
        for index, image in enumerate(decoded):
            if isinstance(image, UnreadableImageError):
                self.tally.add({files.path(index): str(image)})
            else:
                pixels[len(kept)] = image
                kept.append(index)
        self.cached_bytes += pixels.nbytes
        return torch.from_numpy(pixels[: len(kept)]), kept

    def _loader(self, images: ImageSet, batches: ShuffledBatches | list[list[int]]) -> ImageLoader:
        return ImageLoader(images, batches, self.tally, workers=self.workers(), pin=self.pins())
