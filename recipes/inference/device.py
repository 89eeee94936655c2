"""The one device that a model is run on outside training."""

from collections.abc import Mapping
from typing import Any

from lightning import Trainer

from ..errors import UserError
from ..training.trainer import build_trainer


def one_device_trainer(node: Mapping[str, Any]) -> Trainer:
    """A Trainer that only tells the device and the precision of the ``trainer`` settings."""
    trainer = build_trainer({**node, "max_epochs": 1, "strategy": "auto"})
    if trainer.num_devices > 1:
        raise UserError(
            f"trainer.devices={node['devices']} gives {trainer.num_devices} devices, and this command uses "
            "one.\nChoose it with trainer.devices=[N]. To use several, give each a part of the images."
        )
    return trainer
