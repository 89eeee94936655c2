"""A classify checkpoint's backbone and head, without its loss."""

import torch
from torch import Tensor, nn

from ..config.planning import Plan
from ..inference.network import Network
from .heads import build_head


class Classifier(nn.Module):
    """Maps normalised images to logits ``[B, classes]``.

    Attributes:
        has_probabilities: Whether training made their softmax a probability. An SVM's are margins.
    """

    def __init__(self, plan: Plan, network: Network) -> None:
        super().__init__()
        assert plan.checkpoint
        self.class_names = plan.checkpoint.class_names
        self.has_probabilities = plan.choices["loss"] != "svm"
        self.backbone, self.head = network.backbone, build_head(plan, len(self.class_names))
        plan.checkpoint.load_into(self)
        self.eval().requires_grad_(False).to(network.device)

    def forward(self, images: Tensor) -> Tensor:
        return self.head.logits(self.backbone(images))

    def scores(self, embeddings: Tensor) -> Tensor:
        """Probabilities, or an SVM's margins."""
        logits = self.head.logits(embeddings)
        return torch.softmax(logits, 1) if self.has_probabilities else logits
