"""The recipe's DataModule: which photos, at which sizes, each rank sees in each step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.loading.loaders import Resumable
from ..data.loading.module import ShardedData
from .annotations.collection import Collection
from .batches import Batch, BatchRequest, PhotoReader
from .builder import Model

_MAX_DEFAULT_WORKERS = 8  # they start afresh in each epoch


@dataclass(frozen=True)
class _Loader(Resumable):
    """A lazy, resumable loader of batches: see ``ImageLoader``."""

    reader: PhotoReader
    requests: Callable[[], Sequence[BatchRequest]]
    length: int
    note_failures: Callable[[Mapping[str, str]], None]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.reader.read(self.requests()):
            self.note_failures(batch.failures)
            yield batch


class DetectionData(ShardedData):
    """Batches of a collection's photos. ``proposals`` has the training photos' and then the others'."""

    def __init__(
        self, config: Mapping[str, Any], collection: Collection, proposals: Sequence[np.ndarray], model: Model
    ) -> None:
        data = config["data"]
        super().__init__(batch_size=data["batch_size"], num_workers=data["num_workers"], seed=config["seed"])
        self.collection, self.model = collection, model
        self.flip = config["augment"]["flip"]
        self.photos = {"train": collection.train, "val": collection.val}
        count = len(collection.train)
        self.proposals = {"train": proposals[:count], "val": proposals[count:]}
        self.tally.total = len(proposals) + len(collection.skipped)
        self.tally.reasons |= dict.fromkeys(collection.skipped, "it is missing or unreadable")

    def train_dataloader(self) -> _Loader:
        photos, scales = self.photos["train"], self.model.scales
        batches = self.shuffled(len(photos))

        def requests() -> list[BatchRequest]:
            epoch, _ = batches.position()
            rng = np.random.default_rng([self.seed, epoch, 1])  # a draw a photo, however batches are cut
            sides = rng.choice(scales.sides, len(photos))
            flips = rng.random(len(photos)) < self.flip
            views = [scales.view(*each) for each in zip(photos, sides, flips.tolist(), strict=True)]
            return [BatchRequest(indices, [[views[i] for i in indices]], epoch) for indices in batches]

        reader = replace(self.reader("train"), whole_image_fallback=True)
        if self.model.distorts or self.model.detector.context.source == "gradient":  # both need the pixels
            reader = replace(reader, cached_views=())
        return _Loader(reader, requests, len(batches), self.tally.add)

    def val_dataloader(self) -> _Loader:
        return self.test_loader("val")

    def test_loader(self, split: str) -> _Loader:
        """Shard evaluation by whole batches, so that they are the same on any number of ranks.

        The first ones come again until all ranks have as many.
        """
        rank, world_size = self.shard()
        requests = self.model.inference.requests(self.photos[split], self.batch_size)
        places = range(rank, len(requests) + -len(requests) % world_size, world_size)
        own = [requests[place % len(requests)] for place in places]
        return _Loader(self.reader(split), lambda: own, len(own), self.tally.add)

    def reader(self, split: str) -> PhotoReader:
        photos, classes = self.photos[split], len(self.collection.class_names)
        cache, workers = self.model.extractor.cache, self.workers(_MAX_DEFAULT_WORKERS)
        return PhotoReader(photos, self.proposals[split], classes, cache, workers, self.pins())
