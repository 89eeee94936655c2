"""Build the margin head: its sharding, its centres' optimizer, and the check that they fit in memory."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from hydra.utils import get_object
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from fulgurite import CenterAdamW, CenterSGD, MarginSoftmaxLoss
from fulgurite.ops.margin_softmax.memory import capacity, training_bytes

from ..config.instantiate import blame, build
from ..config.planning import Plan
from ..errors import UserError
from ..training.mixing import keep_rows_apart

log = logging.getLogger(__name__)

_CENTER_OPTIMIZERS: dict[Any, tuple[Any, Sequence[str]]] = {
    torch.optim.SGD: (CenterSGD, ("lr", "momentum", "weight_decay", "nesterov")),
    torch.optim.AdamW: (CenterAdamW, ("lr", "betas", "eps", "weight_decay")),
}
_MAX_HOST_NUMEL = 2**28
_ITEMSIZES = {"64-true": 8, "16-true": 2, "bf16-true": 2}


class HeadBuilder:
    """Checks the head's settings before its classes are known, and builds it once they are.

    Attributes:
        optimizer: Takes the head and ``backbone=``. None leaves the centres to torch's optimizer.
    """

    def __init__(self, plan: Plan, trainer: Trainer) -> None:
        self._config, self._trainer = plan.config, trainer
        settings, self._itemsize = plan.config["head"], _ITEMSIZES.get(trainer.precision, 4)
        self.sharded, self.sample_rate = False, settings["sample_rate"]
        for name in {"sharded", "sample_rate"} & set(plan.config["margin"]):
            raise UserError(f"margin.{name} is not a setting. Did you mean head.{name}?")
        example = self.build(2)
        self._sub_centers = getattr(example, "sub_centers", 1)

        node, several = plan.config["optimizer"], trainer.world_size > 1
        with blame("optimizer"):
            center_optimizer, names = _CENTER_OPTIMIZERS.get(get_object(node["_target_"]), (None, ()))
        self._moments: float = int(bool(node.get("momentum"))) if center_optimizer is CenterSGD else 2
        self._unsupported = _unsupported_setting(node, names, example, trainer)
        if self._unsupported and plan.command == "train":
            reason = f"With this {self._unsupported}, torch's optimizer steps the centres"
            if several and settings["sharded"]:
                raise UserError(f"{reason}, so they cannot be sharded. Leave out that or head.sharded=true.")
            log.info("%s: that is slower, and each process holds them all.", reason)
        elif several and settings["sharded"] is False:  # DDP averages a dense gradient
            self._unsupported = "head.sharded=false"
        self.sharded, self.optimizer = several and not self._unsupported, None
        if center_optimizer and not self._unsupported:
            options = {name: node[name] for name in names}
            if center_optimizer is CenterSGD and settings["momentum_dtype"]:
                options["momentum_dtype"] = dtype = getattr(torch, settings["momentum_dtype"])
                self._moments *= dtype.itemsize / self._itemsize
            self.optimizer = partial(center_optimizer, sparse=settings["sparse_updates"], **options)
        has_center_sgd = center_optimizer is CenterSGD and not self._unsupported
        if settings["momentum_dtype"] == "bfloat16" and plan.command == "train" and not has_center_sgd:
            obstacle = self._unsupported or "optimizer"
            raise UserError(
                f"head.momentum_dtype=bfloat16 needs CenterSGD, which this {obstacle} rules out. "
                "Change that, or set head.momentum_dtype=null."
            )

    def build(self, classes: int, *, whole: bool = False) -> MarginSoftmaxLoss:
        """Build a head on torch's default device. With ``whole``, it is not sharded whatever the settings."""
        options: dict[str, Any] = {"sharded": True} if self.sharded and not whole else {}
        if self.sample_rate < 1:
            options["sample_rate"] = self.sample_rate
        size = self._config["backbone"]["embedding_size"]
        head = build("margin", self._config["margin"], num_classes=classes, embedding_size=size, **options)
        if any(map(self._config["augment"].get, ("mixup", "cutmix"))):
            keep_rows_apart(head)
        return head

    def build_on_meta(self, classes: int) -> MarginSoftmaxLoss:
        """Build a head with the shapes that a checkpoint has, and no memory."""
        with torch.device("meta"):
            return self.build(classes, whole=True)

    def is_large(self, classes: int) -> bool:
        """Whether to initialise it on its device. A small one starts on the host, alike for all devices."""
        return self._numel(classes) > _MAX_HOST_NUMEL

    def check_memory(self, classes: int) -> None:
        """Refuse centres that the devices could not train, or the host not save, with nothing else there."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        shards, itemsize = trainer.world_size if self.sharded else 1, self._itemsize
        if classes < shards:
            raise UserError(f"{classes} identities cannot occupy {shards} devices. Set head.sharded=false.")
        dense = 0 if self.optimizer else 1 + (trainer.world_size > 1)  # the gradient, and DDP's copy of it
        cost = training_bytes(self._moments + dense, self.sample_rate, device, itemsize)
        needed = self._numel(math.ceil(classes / shards)) * cost
        available = capacity(device) / (trainer.num_devices if device.type == "cpu" else 1)
        if needed > available:
            raise UserError(
                f"The centres of {classes:,} identities need {needed / 2**30:,.1f} GiB on each device to "
                f"train, and {device} has {available / 2**30:,.1f} GiB for a process.\n"
                + self._cures(math.ceil(shards * needed / available))
            )
        saved = self._numel(classes) * itemsize * (1 + self._moments)
        if self.sharded and trainer.is_global_zero and saved > (memory := capacity(torch.device("cpu"))):
            raise UserError(
                f"A checkpoint gathers {saved / 2**30:,.1f} GiB of centres and their state on this machine, "
                f"which has {memory / 2**30:,.1f} GiB, so the run could never be saved.\n"
                "Start the first rank on a larger one, or lower backbone.embedding_size."
            )

    def _cures(self, devices: int) -> str:
        on_gpu = self._trainer.strategy.root_device.type == "cuda"
        savings = {
            "a lower backbone.embedding_size": True,
            "a lower margin.sub_centers": self._sub_centers > 1,
            "optimizer=sgd": self._moments > 1,
            "head.momentum_dtype=bfloat16": not self._unsupported
            and self._moments == 1
            and self._itemsize > 2,
            "head.sample_rate=0.1": on_gpu and self.sample_rate == 1,
        }
        smaller = f"Or make them smaller with {', '.join(cure for cure, helps in savings.items() if helps)}."
        if self._unsupported:
            cure = f"Leave out {self._unsupported}, with which each holds all centres and a gradient."
            return f"{cure}\n{smaller}"
        keys = "trainer=ddp, trainer.devices and trainer.num_nodes"
        return f"Shard them over at least {devices:,} {'GPUs' if on_gpu else 'machines'}: {keys}.\n{smaller}"

    def _numel(self, classes: int) -> int:
        return classes * self._sub_centers * self._config["backbone"]["embedding_size"]


def _unsupported_setting(
    optimizer: dict[str, Any], known: Sequence[str], head: object, trainer: Trainer
) -> str | None:
    """The setting that the centres' own optimizers cannot follow, if there is one."""
    if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
        return "trainer.strategy"
    if not isinstance(head, MarginSoftmaxLoss):
        return "margin._target_"
    if not known or not set(known) <= set(optimizer):
        return "optimizer._target_"
    unknown = (name for name in optimizer if not name.startswith("_") and name not in (*known, "fused"))
    return next((f"+optimizer.{name}" for name in unknown), None)
