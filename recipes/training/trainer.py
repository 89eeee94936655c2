"""Build Lightning's Trainer from the ``trainer`` settings."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn

from fulgurite._compat import lightning as compat

from ..checkpoints.checkpoint import AtomicCheckpointIO
from ..config.instantiate import build
from ..errors import UserError
from .distributed.slurm import SlurmTasks


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """torch's conversion drops the activation that many timm models keep inside their BatchNorm."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm  # slow to import

        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # the run ends with training


_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


def precision_of(node: Mapping[str, Any]) -> str | int:
    """The user's precision or, for null, the fastest that the device has."""
    if node.get("precision") is not None:
        return node["precision"]
    if node.get("accelerator") in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "32-true"


def compute_dtype(precision: str) -> torch.dtype:
    """The dtype that convolutions take under one of the Trainer's precisions."""
    return _DTYPES.get(precision.split("-")[0], torch.float32)


def has_loss_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def build_trainer(node: Mapping[str, Any]) -> Trainer:
    """A Trainer without loggers, callbacks or bar: the run adds its own once it has checked the data."""
    # The spawning strategies would keep the results in their child processes, and compute the same.
    strategy = "ddp" if node.get("strategy") in ("ddp_spawn", "ddp_fork") else node.get("strategy", "auto")
    if node.get("accelerator") in ("gpu", "cuda") and not torch.accelerator.is_available():
        raise UserError(
            f"trainer.accelerator is {node['accelerator']}, but torch finds no GPU. Use trainer=cpu."
        )
    benchmark = node.get("benchmark") and not node.get("deterministic")
    trainer = build(
        "trainer",
        {
            **node,
            "precision": precision_of(node),
            # For "auto", the recipe puts in a number once it has counted its data.
            "max_epochs": 1 if node.get("max_epochs") == "auto" else node.get("max_epochs"),
            "strategy": strategy,
            "benchmark": benchmark,
            "enable_progress_bar": False,
        },
        callbacks=None,
        plugins=[
            AtomicCheckpointIO(),
            *([TimmSyncBatchNorm()] if node.get("sync_batchnorm") else []),
            *([SlurmTasks()] if SlurmTasks.detect() else []),
        ],
        logger=False,
        enable_checkpointing=False,
        use_distributed_sampler=False,
    )
    compat.disable_sigterm_handling(trainer)
    compat.build_ddp_on_current_stream(trainer)
    compat.disable_checkpoint_search(trainer)
    if TorchElasticEnvironment.detect() and trainer.world_size == 1 < int(os.environ.get("WORLD_SIZE", 1)):
        raise UserError(
            f"torchrun started {os.environ['WORLD_SIZE']} processes, but each would train alone.\n"
            "Add trainer.devices=N for the N processes of a node. On one node, torchrun is not needed."
        )
    for name in ("max_epochs", "max_steps", "limit_train_batches", "val_check_interval"):
        if node.get(name) == 0:
            raise UserError(f"trainer.{name}=0 must be above 0. To measure a model, use `fulgurite eval`.")
    if node.get("max_epochs") in (None, -1) and trainer.max_steps == -1:
        raise UserError("The schedule needs an end. Set trainer.max_epochs or trainer.max_steps.")
    return trainer
