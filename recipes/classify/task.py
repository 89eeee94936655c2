"""Train a backbone and a head on labelled images, and rank the classes of others."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..tracking.report import TRAIN_SET, Report
from ..training.image_task import ImageTask
from . import plots
from .data import ClassifyData
from .heads import Head
from .metrics import TOP, Predictions, accuracies, chances


class ClassifyTask(ImageTask):
    """The checkpoint's weights are ``backbone.*``, and ``head.linear.*`` or ``head.centers``."""

    def __init__(
        self, config: Mapping[str, Any], backbone: nn.Module, head: Head, data: ClassifyData
    ) -> None:
        super().__init__(config, backbone)
        self.head, self.data = head, data
        self._labels = self._ranked = self._gaps = torch.empty(0)

    def forward(self, images: Tensor) -> Tensor:
        """Class scores of normalised images, ``[B, classes]``."""
        return self.head.logits(self.backbone(images))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        embeddings = self.backbone(images)
        outputs = {"loss": self.head(embeddings, labels)}
        if self.is_logging_step():
            outputs["accuracy"] = (self.head.logits(embeddings.detach()).argmax(1) == labels).float().mean()
        return outputs

    def on_validation_epoch_start(self) -> None:
        self._labels = torch.from_numpy(self.data.val_labels).to(self.device)
        shape = (len(self._labels), min(TOP, len(self.data.class_names)))
        self._ranked = torch.zeros(shape, dtype=torch.int64, device=self.device)
        self._gaps = torch.zeros(shape[0], dtype=torch.float32, device=self.device)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, index = batch
        scores = self(images).float()
        top = scores.topk(self._ranked.shape[1])
        self._ranked[index] = top.indices
        self._gaps[index] = top.values[:, 0] - scores.gather(1, self._labels[index, None])[:, 0]

    def on_validation_epoch_end(self) -> None:
        # Each row is filled by one rank and is zero on the others, so no image counts twice.
        reduce, data = self.trainer.strategy.reduce, self.data
        ranked, gaps = (reduce(table, reduce_op="sum").cpu() for table in (self._ranked, self._gaps))
        if not gaps.isfinite().all():  # a ranking of NaNs would pass for a poor accuracy
            self.log_report(Report.not_finite("scores"))
            return
        seen = ranked.any(1).nonzero()[:, 0]  # trainer.limit_val_batches leaves rows of zeros
        is_trained_on, report = torch.from_numpy(data.val_trained_on)[seen], Report()
        for name, rows in (("", seen[~is_trained_on]), (TRAIN_SET, seen[is_trained_on])):
            if len(rows):
                predictions = Predictions(rows, self._labels.cpu()[rows], ranked[rows], gaps[rows])
                report.include(self._report_of(predictions), name)
        self.log_report(report)

    def _report_of(self, predictions: Predictions) -> Report:
        data, classes = self.data, len(self.data.class_names)
        report = Report(accuracies(predictions, classes), chance=chances(predictions.labels))
        words = ", ".join(f"{name.replace('_', ' ')} {report.beside_chance(name)}" for name in report.metrics)
        report.chance = {name: report.chance[name] for name in report.metrics}
        report.lines = [
            f"Wrong on {predictions.wrong.sum():,} of {len(predictions.labels):,} images: {words}"
        ]
        report.plots = {
            "confusion": partial(plots.confusion_matrix, predictions, data.class_names),
            "mistakes": partial(
                plots.worst_mistakes, predictions, data.class_names, data.val_set, data.val_names
            ),
        }
        return report
