"""Classification heads: linear under cross-entropy or the SVM loss, or a margin softmax."""

from torch import Tensor, nn

from fulgurite import MarginSoftmaxLoss, SVMLoss

from ..config.instantiate import build
from ..config.planning import Plan
from ..errors import UserError


class LinearHead(nn.Module):
    """A linear layer under a loss of scores and labels, called as ``MarginSoftmaxLoss`` is."""

    def __init__(self, num_classes: int, embedding_size: int, loss: nn.Module) -> None:
        super().__init__()
        self.linear, self.loss = nn.Linear(embedding_size, num_classes), loss
        nn.init.normal_(self.linear.weight, std=0.01)
        # One-vs-all starts at its best constant, or the many negatives would drown the one positive.
        bias = loss.margin * (2 / num_classes - 1) if isinstance(loss, SVMLoss) else 0
        nn.init.constant_(self.linear.bias, bias)

    def logits(self, embeddings: Tensor) -> Tensor:
        """Class scores, ``[B, num_classes]``."""
        return self.linear(embeddings)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.logits(embeddings), labels)


Head = LinearHead | MarginSoftmaxLoss


def build_head(plan: Plan, num_classes: int) -> Head:
    """Build the ``loss`` group's head; ``loss=margin`` takes its class and settings from ``margin``."""
    config = plan.config
    embedding_size = config["backbone"]["embedding_size"]
    if plan.choices["loss"] == "margin":
        node = config["margin"] | config["loss"]
        if node["_target_"] == "fulgurite.MarginSoftmaxLoss":  # the margin may name a subclass
            node["_target_"] = config["margin"]["_target_"]
        if node.get("sharded"):
            raise UserError("Only recipe=face shards its head. Leave out sharded=true.")
        return build("margin", node, num_classes=num_classes, embedding_size=embedding_size)
    return LinearHead(num_classes, embedding_size, build("loss", config["loss"]))
