"""Feed photos to the student, and turn its outputs into detections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fulgurite import Augment

from ..batches import Batch, BatchRequest, View, ViewCache
from ..inference import agreement, apply_nms, top_boxes
from ..model.regions import mirrored
from ..photos import Detections, Photo
from .network import Student

_SECOND_SCALE = 0.75  # of the mirrored view that the first is compared with


@dataclass(frozen=True)
class StudentStage:
    """The student, with the size and normalisation of its input and the settings of its NMS.

    Attributes:
        side: Photos are stretched to a square of this.
        augment: Normalises, and in training cuts a mosaic to that square.
        cache: Keeps the stretched photos.
    """

    network: Student
    side: int
    augment: Augment
    nms: float
    detections: int
    cache: ViewCache

    @property
    def thresholds(self) -> Tensor:
        return self.network.thresholds

    def view(self, photo: Photo) -> View:
        return View(photo.path, (self.side, self.side), mirrored=False, student=True)

    def requests(self, photos: Sequence[Photo], batch_size: int) -> list[BatchRequest]:
        starts = range(0, len(photos), batch_size)
        batches = [list(range(start, min(start + batch_size, len(photos)))) for start in starts]
        return [BatchRequest(indices, [[self.view(photos[i]) for i in indices]]) for indices in batches]

    def pixels(self, batch: Batch) -> Tensor:
        """The batch's photos, uint8 ``[B, 3, side, side]``."""
        decoded, images = batch.images(), []
        for view in batch.rounds[0]:
            images.append(self.cache[view] if view in self.cache else decoded[view.path, view.size])
            if str(view.path) not in batch.failures:
                self.cache.keep(view, images[-1])
        return torch.cat(images)

    def detect(
        self, batch: Batch, photos: Sequence[Photo], *, compare: bool = False
    ) -> dict[int, Detections]:
        """What was found in each readable photo, by its index."""
        sizes = [photos[index].size for index in batch.indices]
        found = zip(batch.indices, self.detect_in(self.pixels(batch), sizes, compare=compare), strict=True)
        return {index: each for index, each in found if str(photos[index].path) not in batch.failures}

    @torch.no_grad()
    def detect_in(
        self, pixels: Tensor, sizes: Sequence[tuple[int, int]], *, compare: bool = False
    ) -> list[Detections]:
        """Detect in stretched ``pixels`` of photos of these ``sizes``.

        With ``compare``, a smaller mirror image is looked at too, for the ``agreement`` alone.
        """
        images = self.augment(pixels)
        scores, boxes = self._score(images)
        found = [
            apply_nms(own_boxes * own_boxes.new_tensor(size[::-1] * 2), own_scores, self.nms, self.detections)
            for own_boxes, own_scores, size in zip(boxes, scores, sizes, strict=True)
        ]
        if not compare:
            return found
        stride = self.network.backbone.stride
        side = max(1, round(self.side * _SECOND_SCALE / stride)) * stride
        other_scores, other_boxes = self._score(F.interpolate(images.flip(3), side, mode="bilinear"))
        agreed = agreement([top_boxes(scores, boxes), top_boxes(other_scores, mirrored(other_boxes))])
        return [replace(each, agreement=own) for each, own in zip(found, agreed, strict=True)]

    def _score(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, boxes = self.network(images)
        return logits.sigmoid(), boxes.clamp(0, 1)
