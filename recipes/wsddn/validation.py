"""Score what a stage found in the photos, and choose its thresholds."""

import functools
from collections.abc import Mapping
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from ..checkpoints.checkpoint import Checkpoint
from ..data.sources.files import ImageFiles
from ..data.splits.digests import are_among, read_digests
from ..tracking.report import TRAIN_SET, Report
from .builder import Stage
from .data import DetectionData
from .photos import Detections, Photo
from .results.diagnosis import unlocated
from .results.metrics import evaluate
from .student.stage import StudentStage

CHOSEN_ON = "thresholds_chosen_on"
_COMPARED, _FAR_WORSE = ("map", "coco_map", "tag_map", "proxy_score"), 0.6

Found = Mapping[int, Detections]


class Validation:
    """Makes the report of all ranks' detections.

    Attributes:
        chosen_on: The digests of the photos that the thresholds were chosen on, so that those are never
            judged by them. None where a checkpoint does not say, and that may be any photo.
    """

    def __init__(self, data: DetectionData, checkpoint: Checkpoint | None, eleven_point: bool) -> None:
        self._data, self._eleven_point = data, eleven_point
        chosen_on = checkpoint.about.get(CHOSEN_ON) if checkpoint else torch.empty(0, dtype=torch.int64)
        self.chosen_on = chosen_on.numpy().copy() if isinstance(chosen_on, torch.Tensor) else None

    def report(self, stage: Stage, in_val: Found, in_train: Found, *, fitting: bool, is_last: bool) -> Report:
        """While ``fitting``, the stage gets new thresholds. The last report also has the diagnosis."""
        data, names = self._data, self._data.collection.class_names
        (val, found), (train, found_in_train) = self.in_order(in_val, "val"), self.in_order(in_train, "train")
        if not all(np.isfinite(each.top_scores).all() for each in found):
            return Report.not_finite("scores")
        is_student = isinstance(stage, StudentStage)
        score = functools.partial(
            evaluate,
            names,
            eleven_point=self._eleven_point,
            thresholds=None if fitting else stage.thresholds.cpu().numpy(),
            chosen_here=self.chosen_on is None or bool(are_among(self._val_digests, self.chosen_on).any()),
            proposals=None if is_student else data.proposals_by_photo(),
            is_calibrated=is_student,
        )
        is_trained_on = np.array([photo in data.collection.val_trained_on for photo in val], bool)
        held_out = list(compress(val, ~is_trained_on)), list(compress(found, ~is_trained_on))
        report, thresholds = score(*held_out, train, found_in_train)
        if is_trained_on.any():
            train_report, on_train_set = score(
                list(compress(val, is_trained_on)), list(compress(found, is_trained_on))
            )
            if is_trained_on.all():
                corloc = {name: value for name, value in report.metrics.items() if TRAIN_SET in name}
                lines = [line for line in report.lines if line.startswith("CorLoc")]
                report, thresholds = Report(corloc, lines, chance=report.chance), on_train_set
            report.include(train_report, TRAIN_SET)
        stage.thresholds.copy_(torch.from_numpy(thresholds))
        if fitting:
            self.chosen_on = self._val_digests
        if is_last:
            report.lines += unlocated(names, train + val, found_in_train + found)
        return report

    def in_order(self, found: Found, split: str) -> tuple[list[Photo], list[Detections]]:
        order = sorted(found)
        return [self._data.photos[split][index] for index in order], [found[index] for index in order]

    @functools.cached_property
    def _val_digests(self) -> np.ndarray:
        files = ImageFiles(Path(), ((str(photo.path), "") for photo in self._data.photos["val"]))
        return read_digests(files, np.ones(len(files), bool), workers=0)


def compare_stages(report: Report, first_stage: Mapping[str, float]) -> None:
    """Add to the student's report the metrics that the first stage ended with."""
    report.metrics |= {f"first_stage/{name}": first_stage[name] for name in _COMPARED if name in first_stage}
    if "map" in first_stage:
        report.lines.insert(
            1, f"The first stage, which taught this student, had mAP {first_stage['map']:.4f}"
        )
    own, first = report.metrics.get("proxy_score", 1), first_stage.get("proxy_score", 0)
    if "consistency" in first_stage and own < _FAR_WORSE * first:
        report.lines.append(
            f"The student's proxy_score is {own:.2f} and the first stage's {first:.2f}. Raise "
            "trainer.max_epochs, or predict and export with test.stage=first."
        )
