"""Train on images with several labels, and measure each class on its own."""

from functools import partial

import torch
from PIL.Image import Image
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision

from ..tracking.report import Chance, Report
from . import plots
from .heads import multi_hot
from .task import ClassifyTask


class MultiLabelTask(ClassifyTask):
    """A class is named where its score is above 0. Validation keeps every score, ``[images, classes]``."""

    monitor = "val/map"

    def targets(self, labels: Tensor) -> Tensor:
        return multi_hot(self.train_tags[labels], len(self.data.class_names))

    def are_right(self, scores: Tensor, targets: Tensor) -> Tensor:
        return ((scores > 0) == targets.bool()).all(1)

    def on_validation_epoch_start(self) -> None:
        shape = (len(self.data.val_labels), len(self.data.class_names))
        self._scores = torch.zeros(shape, dtype=torch.float32, device=self.device)
        self._seen = torch.zeros(shape[0], dtype=torch.int64, device=self.device)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, index = batch
        self._scores[index] = self(images).float()
        self._seen.index_fill_(0, index, 1)

    def on_validation_epoch_end(self) -> None:
        scores, seen = self.summed(self._scores, self._seen)
        targets = multi_hot(torch.from_numpy(self.data.val_labels), scores.shape[1]).bool()
        self.log_rows(scores, seen.bool(), lambda rows: self._measure(rows, scores[rows], targets[rows]))

    def _measure(self, rows: Tensor, scores: Tensor, targets: Tensor) -> Report:
        report = tag_report(scores, targets, self.data.class_names)
        report.plots = {"mistakes": partial(self._worst_mistakes, rows, scores, targets)}
        return report

    def _worst_mistakes(self, rows: Tensor, scores: Tensor, targets: Tensor) -> Image:
        data, named = self.data, scores > 0
        wrong = (named != targets).any(1).nonzero()[:, 0]
        gaps = (scores.abs() * (named != targets)).amax(1)

        def names(row: int) -> tuple[str, str]:
            true, given = (
                ", ".join(data.class_names[i] for i in marks[row].nonzero()[:, 0].tolist()) or "(none)"
                for marks in (targets, named)
            )
            return true, given

        return plots.mistakes_sheet(rows, wrong, gaps, names, data.val_set, data.val_names)


def tag_report(scores: Tensor, targets: Tensor, class_names: list[str]) -> Report:
    """Measure ``scores`` against bool ``targets``, both ``[N, C]``. Means skip a class without images."""
    count, named, sizes = len(scores), scores > 0, targets.sum(0)
    hits, claims, present = (named & targets).sum(0), named.sum(0), sizes.nonzero()[:, 0].tolist()
    right = (named == targets).all(1)
    metrics = {"exact_match": right.double().mean().item()}
    chance = {"exact_match": Chance(targets.unique(dim=0, return_counts=True)[1].max().item() / count, count)}
    f1, rows = 2 * hits / (sizes + claims), []
    for label in present:
        # As places from 0 to 1: torchmetrics would put scores through a sigmoid, which ties the high ones.
        places = scores[:, label].unique(return_inverse=True)[1].double() / count
        rows.append(
            {
                "class": class_names[label],
                "images": sizes[label].item(),
                "ap": binary_average_precision(places, targets[:, label].long()).item(),
                "precision": (hits[label] / claims[label]).item() if claims[label] else None,
                "recall": (hits[label] / sizes[label]).item(),
                "f1": f1[label].item(),
            }
        )
    if rows:
        metrics |= {
            "map": sum(row["ap"] for row in rows) / len(rows),
            "macro_f1": f1[present].mean().item(),
            "micro_f1": (2 * hits.sum() / (sizes + claims).sum()).item(),
        }
        chance["map"] = Chance(_chance_ap(sizes[present].double(), count).mean().item(), int(sizes.sum()))
    report = Report(metrics, tables={"classes": rows}, chance=chance)
    words = [f"mAP {report.beside_chance('map')}", f"macro F1 {metrics['macro_f1']:.4f}"] if rows else []
    words.append(f"exact match {report.beside_chance('exact_match')}")
    report.lines = [f"A label is wrong on {(~right).sum():,} of {count:,} images: {', '.join(words)}"]
    return report


def _chance_ap(sizes: Tensor, count: int) -> Tensor:
    """The mean AP of random orders. It is above a class's share, and far above that of a rare one."""
    harmonic = torch.arange(1, count + 1).double().reciprocal().sum()
    return (harmonic + (sizes - 1) / max(1, count - 1) * (count - harmonic)) / count
