"""Detect objects: average the first stage's scales and flips, apply NMS, and return to the photo's pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from .batches import Batch, BatchRequest, Scales
from .features import FeatureExtractor, mirror_as
from .model.detector import Detector
from .photos import Detections, Photo

MIN_SCORE = 1e-5
_FIRST_CANDIDATES = 2048


@dataclass(frozen=True)
class InferenceSettings:
    """Test-time augmentation and NMS, from the ``test`` settings."""

    scales: Scales
    flip: bool
    nms: float
    detections: int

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
        self,
        batch: Batch,
        photos: Sequence[Photo],
        extractor: FeatureExtractor,
        detector: Detector,
        *,
        use_tags: bool = False,
    ) -> Iterator[tuple[int, Detections]]:
        """Give each readable photo's index and what was found in it: with ``use_tags``, to teach with."""
        scores = boxes = batch.regions.boxes.new_zeros(())
        tops = []
        for views in batch.rounds:
            seen = extractor(batch, views)
            if use_tags:
                own_scores, moved = detector.score_tagged(seen.features, seen.regions, batch.tags)
            else:
                own_scores, moved = detector.score(seen.features, seen.regions)
            moved = mirror_as(moved, views)
            scores, boxes = scores + own_scores / len(batch.rounds), boxes + moved / len(batch.rounds)
            tops.append(top_boxes(own_scores, moved))
        agreed = agreement(tops) if len(tops) > 1 else [None] * len(batch.indices)
        for place, (index, count) in enumerate(zip(batch.indices, batch.regions.counts, strict=True)):
            if str(photos[index].path) not in batch.failures:
                pixels = boxes[place, :count].clamp(0, 1) * boxes.new_tensor(photos[index].size[::-1] * 2)
                found = apply_nms(pixels, scores[place, :count], self.nms, self.detections)
                yield index, replace(found, agreement=agreed[place])


def apply_nms(boxes: Tensor, scores: Tensor, iou: float, detections: int) -> Detections:
    """Per-class NMS of ``boxes`` ``[R, 4]`` by ``scores`` ``[R, C]``.

    A box is only ever dropped for a better one, so the best few candidates mostly settle the answer.
    """
    classes, candidates = scores.shape[1], _FIRST_CANDIDATES
    while True:
        best, places = scores.flatten().topk(min(candidates, scores.numel()))
        kept = batched_nms(boxes[places // classes], best, places % classes, iou)[:detections]
        if len(kept) == detections or candidates >= scores.numel() or not best[-1] > MIN_SCORE:
            break
        candidates *= 4
    kept = kept[best[kept] > MIN_SCORE]
    top = scores.max(0)
    parts = (
        boxes[places[kept] // classes],
        best[kept],
        places[kept] % classes,
        boxes[top.indices] * (top.values != 0)[:, None],
        top.values,
    )
    return Detections(*(part.cpu().numpy() for part in parts))


def top_boxes(scores: Tensor, boxes: Tensor) -> Tensor:
    """Each class's best of ``boxes`` ``[B, R, 4]`` by ``scores`` ``[B, R, C]``: ``[B, C, 4]``."""
    return boxes.gather(1, scores.argmax(1)[..., None].expand(-1, -1, 4))


def agreement(tops: Sequence[Tensor]) -> list[np.ndarray]:
    """The mean IoU of the first view's :func:`top_boxes` with the other views': ``[C]`` an image."""
    first, *others = (boxes[:, :, None] for boxes in tops)
    overlaps = box_iou(first, torch.cat(others, 2)).nan_to_num(0)
    return list(overlaps.mean((2, 3)).cpu().numpy())
