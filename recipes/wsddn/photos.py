"""Photos, their ground truth and their detections.

Boxes in them are continuous, 0-based x1, y1, x2, y2 in the pixels of the full-size photo, turned upright
as its EXIF tag says.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class GroundTruth:
    """A photo's annotated objects.

    Attributes:
        boxes: float32 ``[K, 4]``.
        labels: int64 ``[K]``.
        difficult: bool ``[K]``; COCO's crowds are too.
        crowd: bool ``[K]``: regions of many objects. None if there are none.
    """

    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Photo:
    """One image file and what is known of it.

    Attributes:
        path: Absolute.
        name: The path from the images' folder, with forward slashes.
        id: What proposal and result files call it: COCO's image id, VOC's stem, or else ``name``.
        size: Height and width.
        tags: The classes present, sorted; none for an empty scene.
        truth: For evaluation alone. None if its boxes are not known.
        drawn: Its boxes from ``data.boxes``, the only ones that training reads. Of each class among them,
            they are all that the photo has.
    """

    path: Path
    name: str
    id: int | str
    size: tuple[int, int]
    tags: tuple[int, ...] = ()
    truth: GroundTruth | None = None
    drawn: GroundTruth | None = None

    def without_difficult_tags(self) -> Self:
        """The photo without the tags of classes whose objects in it are all difficult."""
        if self.truth is None:
            return self
        labels, difficult = self.truth.labels, self.truth.difficult
        dropped = np.setdiff1d(labels[difficult], labels[~difficult])
        dropped = dropped if self.drawn is None else np.setdiff1d(dropped, self.drawn.labels)
        return replace(self, tags=tuple(tag for tag in self.tags if tag not in dropped))


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """What the detector found in one photo, best first.

    Attributes:
        boxes: float32 ``[N, 4]``.
        scores: float32 ``[N]``, from 0 to 1.
        labels: int64 ``[N]``.
        top_boxes: Each class's best box, even if it is not among those N, or zeros: float32 ``[C, 4]``.
        top_scores: Their scores, float32 ``[C]``.
        agreement: The IoU of each class's best boxes in several views of the photo, ``[C]``, if there were.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    top_boxes: np.ndarray
    top_scores: np.ndarray
    agreement: np.ndarray | None = None
