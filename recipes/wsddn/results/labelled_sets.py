"""Write model-labelled sets that hold their own images, YOLO and VOC, a chunk of photos at a time."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ...data.loading.parallel import map_images
from ...data.sources.outputs import MODEL_LABELLED
from ..photos import Detections, Photo
from .formats.common import Box, boxes_of, plain_text, to_json
from .formats.images import copy_image, copy_names
from .formats.voc import VocSet
from .formats.yolo import YoloSet
from .writers import VERSION

log = logging.getLogger(__name__)

FORMATS: dict[str, type[YoloSet | VocSet]] = {"yolo": YoloSet, "voc": VocSet}
_VAL_EVERY = 10


class LabelledSets:
    """A folder in ``folder`` for each of ``formats``. However :meth:`add` ends, each is a whole set.

    Args:
        photos: All that may be added, since they must not share a name.
        info: Says where the labels come from.
    """

    def __init__(
        self,
        folder: Path,
        formats: Iterable[str],
        photos: Sequence[Photo],
        class_names: Sequence[str],
        info: Mapping[str, Any],
    ) -> None:
        self._sets = [FORMATS[name](folder / name, list(map(plain_text, class_names))) for name in formats]
        self._names = copy_names(photos if self._sets else [])
        self._stems: dict[str, list[str]] = {"train": [], "val": []}
        self._seen, self._trained = Counter[int | None](), set[int]()
        for each in self._sets:
            each.folder.mkdir(exist_ok=True)
            (each.folder / MODEL_LABELLED).write_bytes(to_json({"version": VERSION, **info}))

    def add(self, results: Sequence[tuple[Photo, Detections]], workers: int) -> None:
        if not self._sets:
            return
        jobs = [(photo, list(boxes_of(photo, found)), self._split(found)) for photo, found in results]
        try:
            # A signal does not reach the threads, so they end the photos that they have begun.
            with closing(map_images(self._write, jobs, workers, "Copying", threads=True)) as failures:
                for (photo, _, split), failure in zip(jobs, failures, strict=True):
                    if failure:
                        log.warning("%s is not copied, and so is left out: %s.", photo.path, failure)
                    else:
                        self._stems[split].append(self._names[photo].stem)
        finally:
            for each in self._sets:
                each.write_splits(self._stems)

    def _split(self, found: Detections) -> str:
        """Hold out every tenth photo of each class, from its second, unless training lacks a class of it."""
        labels = found.labels.tolist()
        self._seen[best := labels[0] if labels else None] += 1
        if self._seen[best] % _VAL_EVERY == 2 and self._trained.issuperset(labels):
            return "val"
        self._trained.update(labels)
        return "train"

    def _write(self, job: tuple[Photo, list[Box], str]) -> None:
        """All of a photo's files or none: an image without its labels would be taught as background."""
        photo, boxes, split = job
        name = self._names[photo]
        images, labels = zip(*(each.paths(name, split) for each in self._sets), strict=True)
        try:
            for path in images + labels:
                path.parent.mkdir(parents=True, exist_ok=True)
            for each, path in zip(self._sets, labels, strict=True):
                path.write_bytes(each.labels(photo, name, boxes))
            copy_image(photo, images)
        except Exception:
            for path in images + labels:
                path.unlink(missing_ok=True)
            raise
