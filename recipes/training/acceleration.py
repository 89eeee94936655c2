"""Choose how the backbone runs in training: fused, compiled, replayed from CUDA graphs, or as it is."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from fulgurite.callbacks.graph_replay import replay_in_training
from fulgurite.models import IResNet
from fulgurite.ops.backend import use_triton
from fulgurite.ops.resnet.conv import why_not_fp8

from ..config.planning import Plan
from ..errors import UserError
from .compilation import can_compile, compile_for_training
from .trainer import compute_dtype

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
            detail = ", in fp8." if backbone.precision == "fp8" else ". fuse=false leaves that out."
            log.info("Training through fused kernels%s", detail)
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

        keeps_weights_whole = trainer.world_size == 1 or type(trainer.strategy) is DDPStrategy
        if on_gpu and (self.cuda_graphs or (self.cuda_graphs is None and fused and keeps_weights_whole)):
            if synced:
                raise UserError("cuda_graphs=true cannot capture trainer.sync_batchnorm. Leave one out.")
            log.info("Replaying the backbone from CUDA graphs. cuda_graphs=false leaves that out.")
            replay_in_training(backbone, task.device, "Set cuda_graphs=false.")


def check_precision(plan: Plan, trainer: Trainer) -> None:
    """Refuse a ``backbone.precision`` that one of our backbones could not follow, before any data is read."""
    backbone = plan.config.get("backbone", {})
    if (precision := backbone.get("precision")) is None or not backbone["_target_"].startswith("fulgurite."):
        return
    if precision != "fp8":
        raise UserError(
            f"backbone.precision={precision} must be fp8 or null.\n"
            "For 16 bits, leave it out and set trainer.precision=bf16-mixed."
        )
    _check_fp8(plan, trainer)


def check_built_precision(plan: Plan, trainer: Trainer, task: nn.Module) -> None:
    """The same for an IResNet that a user's own ``_target_`` has built."""
    if any(isinstance(module, IResNet) and module.precision == "fp8" for module in task.modules()):
        _check_fp8(plan, trainer)


def _check_fp8(plan: Plan, trainer: Trainer) -> None:
    config, device = plan.config, trainer.strategy.root_device
    keeps_statistics = config.get("finetune", {}).get("keep_statistics")
    syncs_norms = config["trainer"].get("sync_batchnorm")
    unfused = [  # whether a setting rules the kernels out, that setting, and what to set instead
        ("fuse" not in config, f"recipe={plan.spec.name}", ""),
        (config.get("fuse") is False, "fuse=false", "fuse=true, or "),
        (config.get("compile"), "compile=true", "compile=false, or "),
        (keeps_statistics, "finetune.keep_statistics=true", "finetune.keep_statistics=false, or "),
        (syncs_norms, "trainer.sync_batchnorm=true", "trainer.sync_batchnorm=false, or "),
    ]
    for applies, setting, other in unfused:
        if applies:
            raise UserError(
                f"backbone.precision=fp8 needs the fused kernels, which {setting} does without.\n"
                f"Set {other}backbone.precision=null."
            )
    if reason := why_not_fp8(device, compute_dtype(trainer.precision)):
        other = "" if why_not_fp8(device, torch.bfloat16) else "trainer.precision=bf16-mixed, or "
        raise UserError(
            f"backbone.precision=fp8 cannot train here: {reason}.\nSet {other}backbone.precision=null."
        )
