"""Build ``DistributedDataParallel`` on the CUDA stream that trains.

Lightning 2.6 builds it on a new one, for those who capture whole steps as CUDA graphs. DDP keeps each
parameter's AccumulateGrad node, and a node keeps the stream that it was made on. So every gradient would
cross streams, with a wait each time, and torch warns of the mismatch.
"""

from functools import partial

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def keep_ddp_on_the_current_stream(trainer: Trainer) -> None:
    """This changes the strategy that Lightning chose, so that all its names for DDP are covered."""
    if type(strategy := trainer.strategy) is DDPStrategy:
        strategy._setup_model = partial(_wrap, strategy)  # type: ignore[method-assign]


def _wrap(strategy: DDPStrategy, model: nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(model, strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)
