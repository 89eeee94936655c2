"""The recipe's DataModule: which photos, at which sizes, each rank sees in each step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..data.loading.loaders import Resumable
from ..data.loading.module import ShardedData
from .annotations.collection import Collection
from .batches import Batch, BatchRequest, PhotoReader
from .builder import Model, Stage
from .photos import Photo

_MAX_DEFAULT_WORKERS = 8  # they start afresh in each epoch
_DRAWN_SHARE = 0.25  # of the batch size: so many photos with drawn boxes join each batch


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
    """Batches of a collection's photos.

    Args:
        proposals: The training photos' and then the others'. None if only the student is to see them.

    Attributes:
        student_start: In epochs. The training batches from there on are the student's.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        collection: Collection,
        proposals: Sequence[np.ndarray] | None,
        model: Model,
    ) -> None:
        data = config["data"]
        super().__init__(batch_size=data["batch_size"], num_workers=data["num_workers"], seed=config["seed"])
        self.collection, self.model, self.student_start = collection, model, math.inf
        self.flip = config["augment"]["flip"]
        self.photos = {"train": collection.train, "val": collection.val}
        count, self.has_proposals = len(collection.train), proposals is not None
        self.proposals = {"train": proposals[:count], "val": proposals[count:]} if proposals else {}
        self.tally.total = count + len(collection.val) + len(collection.skipped)
        self.tally.reasons |= dict.fromkeys(collection.skipped, "it is missing or unreadable")

    def proposals_by_photo(self) -> dict[Photo, np.ndarray]:
        return {
            photo: boxes[:, :4]
            for split, proposals in self.proposals.items()
            for photo, boxes in zip(self.photos[split], proposals, strict=True)
        }

    def train_dataloader(self) -> _Loader:
        photos, scales, student = self.photos["train"], self.model.scales, self.model.student
        batches = self.shuffled(len(photos))
        drawn = np.array([index for index, photo in enumerate(photos) if photo.drawn], int)
        extra = math.ceil(_DRAWN_SHARE * self.batch_size) if 0 < len(drawn) < len(photos) / 2 else 0

        def requests() -> Iterator[BatchRequest]:
            (epoch, done), (rank, world_size) = batches.position(), self.shard()
            rng = np.random.default_rng([self.seed, epoch, 1])  # a draw a photo, however batches are cut
            sides = rng.choice(scales.sides, len(photos))
            flips = (rng.random(len(photos)) < self.flip).tolist()
            joining = rng.choice(drawn, (len(batches), world_size, extra))[:, rank].tolist()
            length = self.trainer.num_training_batches if self.trainer else len(batches)
            summed = self.trainer.accumulate_grad_batches if self.trainer else 1
            steps = math.ceil(length / summed)  # all of a step's batches are of one stage
            for place, own in enumerate(batches, done):
                indices = own + joining[place]
                if student and epoch * steps + place // summed + 0.5 > self.student_start * steps:
                    views = [student.view(photos[i]) for i in indices]
                else:
                    views = [scales.view(photos[i], sides[i], flips[i]) for i in indices]
                yield BatchRequest(indices, [views], epoch)

        needs_pixels = self.model.distorts or self.model.detector.context.source == "gradient"
        reader = replace(self.reader("train"), needs_pixels=needs_pixels, training=True)
        return _Loader(reader, lambda: list(requests()), len(batches), self.tally.add)

    def val_dataloader(self) -> _Loader:
        """For the stage that the task is in whenever it is read."""
        task: Any = self.trainer.lightning_module  # type: ignore[union-attr]
        loader = self.test_loader("val", self.model)
        return replace(loader, requests=lambda: self.test_loader("val", task.current_stage).requests())

    def test_loader(self, split: str, stage: Stage, limit: float = 1.0) -> _Loader:
        """Shard evaluation by whole batches, so that they are the same on any number of ranks.

        The first ones come again until all ranks have as many. A ``limit`` keeps the first validation
        batches, as Lightning does, and evenly spaced training ones, which may be sorted by class.
        """
        rank, world_size = self.shard()
        requests = stage.requests(self.photos[split], self.batch_size)
        places = range(rank, len(requests) + -len(requests) % world_size, world_size)
        own = [requests[place % len(requests)] for place in places]
        count = limited(len(own), limit)
        own = own[:count] if split == "val" else [own[n * len(own) // count] for n in range(count)]
        return _Loader(self.reader(split), lambda: own, len(own), self.tally.add)

    def sample(self, split: str, count: int, *, drawn: bool = False) -> Iterator[Batch]:
        """Up to ``count`` evenly spaced photos with tags or ``drawn`` boxes, a batch each."""
        photos, scales = self.photos[split], self.model.scales
        tagged = [index for index, photo in enumerate(photos) if (photo.drawn if drawn else photo.tags)]
        places = np.linspace(0, len(tagged), min(len(tagged), count), endpoint=False, dtype=int)
        side = scales.sides[len(scales.sides) // 2]
        requests = [
            BatchRequest([tagged[at]], [[scales.view(photos[tagged[at]], side, False)]]) for at in places
        ]
        return replace(self.reader(split), needs_pixels=True, training=drawn, workers=0).read(requests)

    def reader(self, split: str) -> PhotoReader:
        photos, classes = self.photos[split], len(self.collection.class_names)
        cache, workers = self.model.extractor.cache, self.workers(_MAX_DEFAULT_WORKERS)
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        return PhotoReader(photos, self.proposals.get(split), classes, cache, workers, device)


def limited(batches: int, limit: float) -> int:
    """How many are left by a ``trainer.limit_*_batches``, which is a number of them or a share."""
    return min(batches, limit if isinstance(limit, int) else max(1, int(limit * batches)))
