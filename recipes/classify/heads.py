"""Classification heads: linear under cross-entropy or the SVM loss, or a margin softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulgurite import MarginSoftmaxLoss, SVMLoss

from ..config.instantiate import build
from ..config.planning import Plan
from ..errors import UserError


class BinaryCrossEntropy(nn.Module):
    """Each row's loss of scores and 0 or 1 for each class, both ``[B, C]``, summed over the classes."""

    reduction = "none"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, scores: Tensor, targets: Tensor) -> Tensor:
        targets = targets * (1 - self.label_smoothing) + self.label_smoothing / 2
        return F.binary_cross_entropy_with_logits(scores.to(targets.dtype), targets, reduction="none").sum(1)


class MultiLabelSVM(SVMLoss):
    """As ``BinaryCrossEntropy``, with the hinge. Each score is a row whose one class is there or is not."""

    def __init__(self, *, margin: float = 1.0, coefficient: float = 1.0, squared: bool = True) -> None:
        settings: dict[str, Any] = {"negative_label": "background", "reduction": "none"}
        super().__init__(margin=margin, coefficient=coefficient, squared=squared, **settings)

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        return super().forward(scores.reshape(-1, 1), labels.flatten().long() - 1).view(scores.shape).sum(1)


_FOR_SEVERAL_LABELS = {"torch.nn.CrossEntropyLoss": BinaryCrossEntropy, "fulgurite.SVMLoss": MultiLabelSVM}


class LinearHead(nn.Module):
    """A linear layer under a loss of scores and labels, called as ``MarginSoftmaxLoss`` is."""

    def __init__(self, num_classes: int, embedding_size: int, loss: nn.Module) -> None:
        super().__init__()
        self.linear, self.loss = nn.Linear(embedding_size, num_classes), loss
        nn.init.normal_(self.linear.weight, std=0.01)
        nn.init.zeros_(self.linear.bias)
        self.start_from(torch.tensor(1 / num_classes, dtype=torch.float64))

    @torch.no_grad()
    def start_from(self, shares: Tensor) -> None:
        """Start one-vs-all at the best constant for classes in these ``shares`` of the images.

        Otherwise the many negatives would drown the few positives.
        """
        if isinstance(self.loss, SVMLoss):
            self.linear.bias.copy_(self.loss.margin * (2 * shares - 1))
        elif isinstance(self.loss, BinaryCrossEntropy):
            self.linear.bias.copy_(shares.logit(1e-6))

    def logits(self, embeddings: Tensor) -> Tensor:
        """Class scores, ``[B, num_classes]``."""
        return self.linear(embeddings)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.logits(embeddings), labels)


Head = LinearHead | MarginSoftmaxLoss


def build_head(plan: Plan, num_classes: int) -> Head:
    """Build the ``loss`` group's head; ``loss=margin`` takes its class and settings from ``margin``."""
    config = plan.config
    embedding_size, multi_label = config["backbone"]["embedding_size"], config["data"]["multi_label"]
    if plan.choices["loss"] == "margin":
        if multi_label:
            raise UserError("loss=margin takes one label an image. For several, use cross_entropy or svm.")
        node = config["margin"] | config["loss"]
        if node["_target_"] == "fulgurite.MarginSoftmaxLoss":  # the margin may name a subclass
            node["_target_"] = config["margin"]["_target_"]
        if node.get("sharded"):
            raise UserError("Only recipe=face shards its head. Leave out sharded=true.")
        return build("margin", node, num_classes=num_classes, embedding_size=embedding_size)
    node = dict(config["loss"])
    if multi_label and node["_target_"] in _FOR_SEVERAL_LABELS:
        target = _FOR_SEVERAL_LABELS[node.pop("_target_")]
        return LinearHead(num_classes, embedding_size, build("loss", node, target))
    return LinearHead(num_classes, embedding_size, build("loss", node))


def multi_hot(tags: Tensor, num_classes: int) -> Tensor:
    """Float32 ``[B, num_classes]`` from each image's classes, padded with -1, ``[B, T]``."""
    marks = torch.zeros(len(tags), num_classes + 1, dtype=torch.float32, device=tags.device)
    return marks.scatter_(1, tags + 1, 1)[:, 1:]
