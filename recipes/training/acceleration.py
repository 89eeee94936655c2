"""Choose how the backbone runs in training: fused, compiled, replayed from CUDA graphs, or as it is."""

import logging
from collections.abc import Mapping
from typing import Any

from lightning import Callback, Trainer
from torch import nn

from fulgurite.callbacks.graph_replay import replay_in_training
from fulgurite.models import IResNet
from fulgurite.ops.backend import use_triton

from ..errors import UserError
from .compilation import can_compile, compile_for_training

log = logging.getLogger(__name__)

_MIN_STEPS_TO_COMPILE = 5000


class Acceleration(Callback):
    """Follows the keys ``fuse``, ``compile`` and ``cuda_graphs``, whose null leaves the choice to the run."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.fuse, self.compile, self.cuda_graphs = (
            config.get(key, False) for key in ("fuse", "compile", "cuda_graphs")
        )
        if self.fuse and self.compile:
            raise UserError("fuse=true and compile=true are two ways to run the backbone. Leave one out.")
        self._keeps_statistics = config.get("finetune", {}).get("keep_statistics")

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        backbone, on_gpu = task.backbone, task.device.type == "cuda"
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in task.modules())
        wanted = self.fuse or (self.fuse is None and not self.compile)
        fits = isinstance(backbone, IResNet) and backbone.is_standard() and use_triton(backbone.conv1.weight)
        fused = bool(wanted and fits and not self._keeps_statistics)
        for module in backbone.modules():
            if isinstance(module, IResNet):
                module.fused = fused
        if fused:
            log.info("Training through fused kernels. fuse=false leaves that out.")
        elif self.fuse:
            log.warning(
                "fuse=true has no effect: it takes an IResNet, an NVIDIA GPU since Ampere and a C compiler, "
                "without finetune.keep_statistics, trainer.sync_batchnorm or float64."
            )

        steps = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
        is_worth_compiling = on_gpu and steps >= _MIN_STEPS_TO_COMPILE and not synced
        compiles = not fused and (self.compile or (self.compile is None and is_worth_compiling))
        if compiles and can_compile(task.device, asked=bool(self.compile)):
            log.info("Compiling the backbone, so the first step is slow. compile=false leaves that out.")
            compile_for_training(backbone)

        # A replay gives all gradients at once, too late to overlap DDP's sums.
        is_single_process = trainer.world_size == 1
        if on_gpu and (self.cuda_graphs or (self.cuda_graphs is None and fused and is_single_process)):
            if synced:
                raise UserError("cuda_graphs=true cannot capture trainer.sync_batchnorm. Leave one out.")
            log.info("Replaying the backbone from CUDA graphs. cuda_graphs=false leaves that out.")
            replay_in_training(backbone, task.device, "Set cuda_graphs=false.")
