"""Train a backbone and a head on labelled images, and rank the classes of others."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fulgurite import MixedLabels

from ..tracking.report import TRAIN_SET, Report
from ..training.callbacks.finetuning import Finetuning
from ..training.image_task import ImageTask
from ..training.mixing import heavier_labels, mean_loss
from . import plots
from .data import ClassifyData
from .heads import Head
from .metrics import TOP, Predictions, accuracies, chances


class ClassifyTask(ImageTask):
    """The checkpoint's weights are ``backbone.*``, and ``head.linear.*`` or ``head.centers``.

    Attributes:
        train_tags: The data's, on the device.
        balancing: Each training label's weight under ``data.balance``, or else 1.
    """

    train_tags: Tensor
    balancing: Tensor

    def __init__(
        self,
        config: Mapping[str, Any],
        backbone: nn.Module,
        head: Head,
        data: ClassifyData,
        finetuning: Finetuning | None = None,
    ) -> None:
        super().__init__(config, backbone, finetuning)
        self.head, self.data = head, data
        self._labels = self._ranked = self._gaps = torch.empty(0)
        if data.balance and not data.multi_label:
            self.monitor = "val/balanced_accuracy"

    def on_fit_start(self) -> None:
        super().on_fit_start()
        data = self.data  # these are no buffers, which DDP would send at every step
        self.train_tags = torch.from_numpy(data.train_tags).to(self.device)
        weights = torch.from_numpy(data.balancing()) if data.balance else torch.ones(len(data.train_tags))
        self.balancing = weights.float().to(self.device)

    def forward(self, images: Tensor) -> Tensor:
        """Class scores of normalised images, ``[B, classes]``."""
        return self.head.logits(self.backbone(images))

    def targets(self, labels: Tensor) -> Tensor:
        """What the loss takes for these labels of the training set."""
        return labels

    def are_right(self, scores: Tensor, targets: Tensor) -> Tensor:
        return scores.argmax(1) == targets

    def training_step(self, batch: tuple[Tensor, Tensor | MixedLabels]) -> dict[str, Tensor]:
        images, labels = batch
        embeddings = self.backbone(images)
        outputs = {"loss": mean_loss(self._losses, embeddings, labels)}
        if self.is_logging_step():
            scores = self.head.logits(embeddings.detach())
            outputs["accuracy"] = self.are_right(scores, self.targets(heavier_labels(labels))).float().mean()
        return outputs

    def _losses(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Each image's, or their mean if nothing weights them."""
        losses = self.head(embeddings, self.targets(labels))
        if losses.ndim > 1:  # a user's own loss may give one for each class
            losses = losses.mean(1)
        return losses * self.balancing[labels] if self.data.balance == "weights" else losses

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
        (ranked, gaps), labels = self.summed(self._ranked, self._gaps), self._labels.cpu()

        def measure(rows: Tensor) -> Report:
            return self._report_of(Predictions(rows, labels[rows], ranked[rows], gaps[rows]))

        self.log_rows(gaps, ranked.any(1), measure)

    def summed(self, *tables: Tensor) -> list[Tensor]:
        """Each row is filled by one rank and is zero on the others, so no image counts twice."""
        return [self.trainer.strategy.reduce(table, reduce_op="sum").cpu() for table in tables]

    def log_rows(self, scores: Tensor, seen: Tensor, measure: Callable[[Tensor], Report]) -> None:
        """Measure the images in the mask ``seen``: all, but for ``trainer.limit_val_batches``."""
        if not scores.isfinite().all():  # a ranking of NaNs would pass for a poor accuracy
            self.log_report(Report.not_finite("scores"))
            return
        is_trained_on, report = torch.from_numpy(self.data.val_trained_on), Report()
        for name, mask in (("", seen & ~is_trained_on), (TRAIN_SET, seen & is_trained_on)):
            if mask.any():
                report.include(measure(mask.nonzero()[:, 0]), name)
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
