"""Top-1, top-5 and balanced accuracy, in memory that grows with images plus classes, not their product."""

from dataclasses import dataclass

from torch import Tensor

from ..tracking.report import Chance

TOP = 5


@dataclass(frozen=True)
class Predictions:
    """The top classes of N validation images.

    Attributes:
        images: Their indices in the validation set, ``[N]``.
        labels: Their classes, ``[N]``.
        ranked: The best ``TOP`` classes, or all if there are fewer, best first: ``[N, K]``.
        gaps: How far the best class's score is above the right one's, ``[N]``.
    """

    images: Tensor
    labels: Tensor
    ranked: Tensor
    gaps: Tensor

    @property
    def best(self) -> Tensor:
        return self.ranked[:, 0]

    @property
    def wrong(self) -> Tensor:
        return self.best != self.labels


def accuracies(predictions: Predictions, num_classes: int) -> dict[str, float]:
    """Top-1; the mean of top-1 over the classes that have images; and top-5, if it could be below 1."""
    labels, right = predictions.labels, ~predictions.wrong
    # torchmetrics' macro average fills a table of classes × classes, 80 GB for 100,000 of them.
    sizes = labels.bincount(minlength=num_classes)
    recalls = labels[right].bincount(minlength=num_classes)[sizes > 0] / sizes[sizes > 0]
    metrics = {"accuracy": right.float().mean().item(), "balanced_accuracy": recalls.mean().item()}
    if num_classes > TOP:
        metrics["top5_accuracy"] = (predictions.ranked == labels[:, None]).any(1).float().mean().item()
    return metrics


def chances(labels: Tensor) -> dict[str, Chance]:
    """Chance levels: what always naming the commonest classes would score."""
    sizes = labels.unique(return_counts=True)[1].sort(descending=True).values.double()
    even = len(sizes) ** 2 / sizes.reciprocal().sum().item()  # images that would make a mean as steady
    return {
        "accuracy": Chance(sizes[0].item() / len(labels), len(labels)),
        "balanced_accuracy": Chance(1 / len(sizes), round(even)),
        "top5_accuracy": Chance(sizes[:TOP].sum().item() / len(labels), len(labels)),
    }
