"""The loss of a batch whose images mixup or CutMix may have mixed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulgurite import MixedLabels

from ..errors import UserError


def keep_rows_apart(loss: Any) -> None:
    """Make a loss or a margin head give each image's value, so that those can be weighted."""
    if not hasattr(loss, "reduction"):
        raise UserError(
            "These settings weight each image's loss, as augment.mixup and augment.cutmix do.\n"
            f"Give {type(loss).__name__} a `reduction` attribute that may be 'none', as torch's losses have."
        )
    loss.reduction = "none"


def mean_loss(
    head: Callable[[Tensor, Tensor], Tensor], embeddings: Tensor, labels: Tensor | MixedLabels
) -> Tensor:
    """A mixed image costs its share of each label's loss. ``head`` must then keep its rows apart.

    It is called once, since a head may draw classes, keep statistics or talk to other ranks.
    """
    if not isinstance(labels, MixedLabels):
        return head(embeddings, labels).mean()
    first, second, share = labels
    losses = head(embeddings.repeat(2, 1), torch.cat([first, second]))
    return (losses * torch.cat([share, 1 - share])).sum() / len(first)


def heavier_labels(labels: Tensor | MixedLabels) -> Tensor:
    return (
        labels.first.where(labels.weight >= 0.5, labels.second) if isinstance(labels, MixedLabels) else labels
    )
