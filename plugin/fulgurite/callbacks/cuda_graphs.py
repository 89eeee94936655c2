"""The callback that replays a submodule's training passes from CUDA graphs."""

from collections.abc import Sequence
from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from .base import Callback
from .graph_replay import replay_in_training


class CUDAGraphs(Callback):
    """Replay a submodule's forward and backward passes from CUDA graphs, to save the host their launches.

    The passes are captured at the first training batch. Evaluation, a batch of another shape and any device
    but a GPU run as they would without the callback. Checkpoints do not change, and the submodule is as
    before once ``fit`` ends.

    The submodule may take and return tensors in tuples, lists and dicts. It must do the same GPU work for
    every batch, and read no value back to the host.

    Args:
        module: Its name in the LightningModule, such as ``"model.encoder"``, or several names.
            ``""`` is the LightningModule's own ``forward``.

    Example:
        ```python
        trainer = Trainer(callbacks=[CUDAGraphs("backbone")])
        ```
    """

    def __init__(self, module: str | Sequence[str] = "backbone") -> None:
        names = [module] if isinstance(module, str | nn.Module) else list(module)
        self.names = [name for name in dict.fromkeys(names) if isinstance(name, str)]
        if not self.names or set(names) != set(self.names):
            raise TypeError('CUDAGraphs takes the name of a submodule, as in CUDAGraphs("backbone").')
        self._undo = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        modules = {name: _find_submodule(pl_module, name) for name in self.names}
        if pl_module.device.type != "cuda":
            return
        for name, module in modules.items():
            if trainer.world_size > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in module.modules()):
                raise ValueError(
                    f"CUDAGraphs cannot capture the SyncBatchNorm in {name!r}. "
                    "Leave out sync_batchnorm, or the callback."
                )
            cure = "Give CUDAGraphs a part of it instead, or remove the callback."
            self._undo.callback(replay_in_training(module, pl_module.device, cure))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()


def _find_submodule(parent: nn.Module, name: str) -> nn.Module:
    try:
        module = parent.get_submodule(name)
    except AttributeError:
        children = ", ".join(repr(child) for child, _ in parent.named_children()) or "none"
        raise ValueError(
            f"CUDAGraphs found no submodule {name!r} in {type(parent).__name__}. It has {children}."
        ) from None
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        raise ValueError(f"CUDAGraphs cannot capture {name!r}, which is never called. Name its members.")
    return module
