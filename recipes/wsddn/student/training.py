"""Self-training: when the student starts, which boxes it learns from in each round, and its step."""

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import UserError
from ..batches import Batch
from ..photos import Detections, Photo
from .labels import pseudo_boxes, relabelled, with_drawn
from .loss import student_losses
from .mosaic import mosaics
from .stage import StudentStage

log = logging.getLogger(__name__)

ENTRY, _VERSION = "student", 1  # in a checkpoint's "fulgurite", from the student's first step on
_MIN_BACKGROUND = 0.1
_NO_BOXES = np.zeros((0, 6), np.float32)


class SelfTraining:
    """The student's part of a run. Times are in epochs, which a resumed run's batch size does not change.

    Args:
        settings: The ``student`` section.
        photos: Those that are trained on.
        saved: A checkpoint's ``state_dict``, if the student had started.

    Attributes:
        start, end: When it trains, once ``place`` has been called.
        round: The one that its boxes are of, from 1; 0 until it has started.
        first_stage: The metrics that the first stage ended with.
    """

    def __init__(
        self,
        stage: StudentStage,
        settings: Mapping[str, Any],
        photos: Sequence[Photo],
        saved: Mapping[str, Any] | None,
    ) -> None:
        self.stage, self._settings, self._photos = stage, settings, photos
        self.start, self.end, self.round = math.inf, math.inf, 0
        self.first_stage: dict[str, float] = {}
        self._rows: list[np.ndarray] | None = None
        self._digest = hashlib.sha256(
            ascii([(photo.name, photo.tags) for photo in photos]).encode()
        ).hexdigest()
        counts = np.bincount([tag for photo in photos for tag in photo.tags], minlength=len(stage.thresholds))
        # A tagged photo may hold objects that no box marks. So it teaches its class's background only as far
        # as there are no other photos to do that.
        self._tagged_background = (counts / max(1, len(photos))).clip(_MIN_BACKGROUND).astype(np.float32)
        if saved:
            self.start, self.round, self.first_stage = saved["start"], saved["round"], saved["first_stage"]
            if saved["photos"] == self._digest:  # else they are labelled again
                self._rows = [rows.numpy().copy() for rows in saved["boxes"].split(saved["counts"].tolist())]

    def state_dict(self) -> dict[str, Any]:
        rows = self._rows or []
        return {
            "version": _VERSION,
            "start": self.start,
            "round": self.round,
            "first_stage": self.first_stage,
            "photos": self._digest if rows else "",
            "boxes": torch.from_numpy(np.concatenate([_NO_BOXES, *rows])),
            "counts": torch.tensor(list(map(len, rows)), dtype=torch.int64),
        }

    def place(self, epochs: float, steps_per_epoch: int, steps_done: int) -> int:
        """Give it its share of a run of so many ``epochs``, unless it has started. Gives its first step."""
        if not self.round:
            first_step = round((1 - self._settings["share"]) * epochs * steps_per_epoch)
            self.start = max(first_step, steps_done, 1) / steps_per_epoch
        self.end = epochs
        return round(self.start * steps_per_epoch)

    def round_due(self, time: float) -> int | None:
        """The round that the photos are to be labelled for before the step at this ``time``, if any.

        Round 1 is the first stage's. It comes again if a resumed run has other photos or tags.
        """
        if self._rows is None:
            return 1
        rounds = self._settings["rounds"]
        due = 1 + int((time - self.start) / max(self.end - self.start, 1e-9) * rounds + 1e-9)
        return min(due, rounds) if min(due, rounds) > self.round else None

    def label(self, found: Mapping[int, Detections], number: int) -> None:
        """Take the boxes for round ``number`` from what the latest detector found in the photos."""
        rows = []
        for index, photo in enumerate(self._photos):
            if index not in found:
                rows.append(_NO_BOXES)
            elif self._rows is None:
                rows.append(pseudo_boxes(photo, found[index]))
            else:
                rows.append(relabelled(photo, found[index], self._rows[index]))
        self._rows = rows
        log.info(
            "Round %d of %d: the student learns from %s boxes, which %s found in %s photos.",
            *(number, self._settings["rounds"], f"{sum(int(rows[:, 5].sum()) for rows in self._rows):,}"),
            *("it" if number > 1 else "the first stage", f"{len(found):,}"),
        )
        self.round = number

    def step(self, batch: Batch, rng: np.random.Generator, flip: float) -> dict[str, Tensor]:
        """The loss and its parts, on mosaics of the batch's photos."""
        assert self._rows is not None
        rows, background = [], np.ones((len(batch.indices), len(self._tagged_background)), np.float32)
        for index, weights in zip(batch.indices, background, strict=True):
            photo = self._photos[index]
            if str(photo.path) in batch.failures:
                rows.append(_NO_BOXES)
                continue
            rows.append(with_drawn(photo, self._rows[index]))
            for tag in photo.tags:
                is_drawn = photo.drawn is not None and tag in photo.drawn.labels
                weights[tag] = 1 if is_drawn else self._tagged_background[tag] * (tag in rows[-1][:, 4])
        stage, views = self.stage, self._settings["views"]
        images, targets = mosaics(
            stage.pixels(batch), rows, background, stage.augment, rng, views=views, flip=flip
        )
        logits, boxes = stage.network(images)
        with torch.autocast(images.device.type, enabled=False):
            return student_losses(logits, boxes, targets)


def saved_state(about: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The student's entry in a checkpoint's ``about``. None if it has not started."""
    if (saved := about.get(ENTRY)) and saved["version"] > _VERSION:
        raise UserError(f"The checkpoint's student has version {saved['version']}. Upgrade fulgurite.")
    return saved
