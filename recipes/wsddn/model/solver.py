"""The detector's loss reduction, and its learning rates and weight decay by parameter."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn


@dataclass(frozen=True)
class Solver:
    """The ``solver`` settings, which let a preset follow a Caffe model's ``lr_mult`` and ``decay_mult``.

    Attributes:
        tag_loss: Whether the loss on the tags is the sum or the mean over classes.
        refinement_lr_factor: The refinement heads' learning rate over ``optimizer.lr``.
        bias_lr_factor: A bias's learning rate over that of its layer's weight.
        bias_decay: Whether weight decay applies to biases.
    """

    tag_loss: Literal["sum", "mean"] = "sum"
    refinement_lr_factor: float = 1.0
    bias_lr_factor: float = 1.0
    bias_decay: bool = True

    def split_biases(
        self, groups: Sequence[dict[str, Any]], model: nn.Module, lr: float
    ) -> list[dict[str, Any]]:
        """Give ``model``'s biases groups of their own, in place: checkpoints hold moments by position."""
        if self.bias_lr_factor == 1 and self.bias_decay:
            return list(groups)
        biases = {parameter for name, parameter in model.named_parameters() if name.endswith(".bias")}
        split = []
        for group in groups:
            factor = group.get("lr_factor", 1) * self.bias_lr_factor
            for_biases = {"lr": factor * lr, "lr_factor": factor} | (
                {} if self.bias_decay else {"weight_decay": 0.0}
            )
            for is_bias, run in itertools.groupby(group["params"], biases.__contains__):
                split.append(group | {"params": list(run)} | (for_biases if is_bias else {}))
        return split
