"""Detect objects: average scales and flips, apply NMS, and return to the photo's own pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from .batches import Batch, BatchRequest, Scales
from .features import FeatureExtractor, mirror_as
from .model.detector import Detector
from .photos import Detections, Photo

_MIN_SCORE = 1e-5
_FIRST_CANDIDATES = 2048


@dataclass(frozen=True)
class InferenceSettings:
    """Test-time augmentation and NMS, from the ``test`` settings."""

    scales: Scales
    flip: bool
    nms: float
    detections: int
    eleven_point: bool

    def requests(self, photos: Sequence[Photo], batch_size: int) -> list[BatchRequest]:
        """Batch the photos by aspect ratio, so that they share the backbone's calls."""
        order = sorted(range(len(photos)), key=lambda index: photos[index].size[0] / photos[index].size[1])
        rounds = [(side, flip) for side in self.scales.sides for flip in (False, True)[: 1 + self.flip]]
        return [
            BatchRequest(indices, [[self.scales.view(photos[i], *how) for i in indices] for how in rounds])
            for indices in (order[start : start + batch_size] for start in range(0, len(order), batch_size))
        ]

    @torch.no_grad()
    def detect(
        self, batch: Batch, photos: Sequence[Photo], extractor: FeatureExtractor, detector: Detector
    ) -> Iterator[tuple[int, Detections]]:
        """Give each readable photo's index and what was found in it."""
        scores = boxes = batch.regions.boxes.new_zeros(())
        for views in batch.rounds:
            seen = extractor(batch, views)
            own_scores, moved = detector.score(seen.features, seen.regions)
            scores = scores + own_scores / len(batch.rounds)
            boxes = boxes + mirror_as(moved, views) / len(batch.rounds)
        for place, (index, count) in enumerate(zip(batch.indices, batch.regions.counts, strict=True)):
            if str(photos[index].path) not in batch.failures:
                pixels = boxes[place, :count].clamp(0, 1) * boxes.new_tensor(photos[index].size[::-1] * 2)
                yield index, self.apply_nms(pixels, scores[place, :count])

    def apply_nms(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Per-class NMS of ``boxes`` ``[R, 4]`` by ``scores`` ``[R, C]``.

        A box is only ever dropped for a better one, so the best few candidates mostly settle the answer.
        """
        classes, candidates = scores.shape[1], _FIRST_CANDIDATES
        while True:
            best, places = scores.flatten().topk(min(candidates, scores.numel()))
            kept = batched_nms(boxes[places // classes], best, places % classes, self.nms)[: self.detections]
            if len(kept) == self.detections or candidates >= scores.numel() or not best[-1] > _MIN_SCORE:
                break
            candidates *= 4
        kept = kept[best[kept] > _MIN_SCORE]
        top = scores.max(0)
        parts = (
            boxes[places[kept] // classes],
            best[kept],
            places[kept] % classes,
            boxes[top.indices] * (top.values != 0)[:, None],
            top.values,
        )
        return Detections(*(part.cpu().numpy() for part in parts))
