"""Choose how the backbone runs in training."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from lightning import Callback, Trainer
from torch import nn

from ..errors import UserError
from .compilation import compile_for_training

log = logging.getLogger(__name__)

_STEPS_THAT_REPAY_IT = 5000


class Acceleration(Callback):
    """Follows the ``compile`` key, whose null leaves the choice to the device and the run's length."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        wanted = config.get("compile", False)
        if wanted is not None and type(wanted) is not bool:
            raise UserError(f"compile={wanted} must be true, false or null.")
        self.wanted = wanted

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        steps = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
        pays = task.device.type == "cuda" and find_spec("triton") and steps >= _STEPS_THAT_REPAY_IT
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in task.modules())  # breaks the graphs
        if self.wanted or (self.wanted is None and pays and not synced):
            log.info("Compiling the backbone, so the first step is slow. compile=false leaves that out.")
            compile_for_training(task.backbone)
