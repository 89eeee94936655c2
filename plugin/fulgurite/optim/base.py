"""What the centres' optimizers share: taking the factors, wrapping the backbone's optimizer, and saving."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..losses.margin import MarginSoftmaxLoss
from ..ops.center_factors import Gradient, Ledger
from ..ops.rival_walk import Rows
from ..ops.room import require_room, training_bytes

_NUMBERS_A_CHUNK = 2**25


class CenterOptimizer(Optimizer, ABC):
    """``param_groups[0]`` is the centres', and the others are the backbone optimizer's own.

    Beside the centres, that first group lists a stand-in of one number, by which a loss scaler reaches them.
    """

    def __init__(
        self, head: MarginSoftmaxLoss, defaults: dict[str, Any], backbone: Optimizer | None, moments: int
    ) -> None:
        if not isinstance(head, MarginSoftmaxLoss):
            raise TypeError(f"head must be a MarginSoftmaxLoss itself, got {type(head).__name__}.")
        if backbone is not None and not isinstance(backbone, Optimizer):
            raise TypeError(f"backbone must be the backbone's optimizer, got {type(backbone).__name__}.")
        head._settle()
        centers = head.centers
        if backbone and any(p is centers for group in backbone.param_groups for p in group["params"]):
            raise ValueError(
                "The backbone's optimizer also has the centres. Give it the other parameters only."
            )
        cost = training_bytes(moments, head.sample_rate, centers.device, centers.element_size())
        require_room(
            len(centers), head.embedding_size, cost, centers.device, f"to train with {type(self).__name__}"
        )
        self._adopt(head, defaults, backbone)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"head": self.head, "backbone": self.backbone}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(state["head"], state["defaults"], state["backbone"])
        self.state = state["state"]
        self._take_settings(state["param_groups"][0])

    def release(self) -> None:
        """Let the head form a ``.grad`` again, for another optimizer. Deleting this one does too."""
        self._ledger.release()
        self.head._has_optimizer = Ledger.of(self.head.centers) is not None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.param_groups:
            return super().add_param_group(param_group)
        if self.backbone is None:
            raise ValueError(f"{type(self).__name__} steps one head. Give other parameters to its backbone=.")
        self.backbone.add_param_group(param_group)
        return self._link()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._ledger.clear()
        self.head.centers.grad = None
        if self.backbone:
            self.backbone.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the backbone and the centres. The centres' gradient is used up."""
        if Ledger.of(self.head.centers) is not self._ledger:
            raise RuntimeError(f"This {type(self).__name__} was released, or a newer one has taken its head.")
        with torch.enable_grad():
            loss = closure() if closure else None
        if self.backbone:
            self._link()  # loading a state into it replaces its groups
            self.backbone.step()
        dense = self.head.centers.grad  # from another loss, or from DDP
        if dense is not None and self._ledger.pending and dist.is_available() and dist.is_initialized():
            dense = dense if dense.any() else None  # DDP on one rank leaves zeros, which would decay all rows
        gradient = self._ledger.take(all_rows=dense is not None)
        if gradient or dense is not None:
            with torch.no_grad():
                self._step_centers(gradient, dense)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the centres numbered last. If they are sharded, rank 0 gets all their state."""
        inner = self.backbone.state_dict() if self.backbone else {"state": {}, "param_groups": []}
        place, shard = sum(len(group["params"]) for group in inner["param_groups"]), self.head._settle()
        state = {
            name: shard.collect(value) if value.dim() == 2 else value
            for name, value in self._own_state().items()
        }
        return inner | {
            "state": inner["state"] | ({place: state} if state else {}),
            "param_groups": [self.param_groups[0] | {"params": [place]}, *inner["param_groups"]],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's rows of a state that any number of ranks saved."""
        (own, *others), centers, shard = state_dict["param_groups"], self.head.centers, self.head._settle()
        if len(own["params"]) != 1 or len(others) != len(self.param_groups) - 1 or self.defaults.keys() - own:
            raise ValueError(
                f"This is not the state of a {type(self).__name__} with the same backbone groups."
            )
        states = dict(state_dict["state"])
        state = {name: shard.cut(x) for name, x in states.pop(own["params"][0], {}).items() if x is not None}
        for name, value in state.items():
            if value.dim() and value.shape != centers.shape:
                raise ValueError(
                    f"{name} was saved as {list(value.shape)}; the centres are {list(centers.shape)}."
                )
        if self.backbone:
            self.backbone.load_state_dict(state_dict | {"state": states, "param_groups": others})
        self.state.clear()
        self.state[centers] = {
            name: value.to(centers.device, centers.dtype if value.dim() else None, copy=True).contiguous()
            for name, value in state.items()
        }
        self._take_settings(own)
        self._link()

    def _adopt(self, head: MarginSoftmaxLoss, defaults: dict[str, Any], backbone: Optimizer | None) -> None:
        self.head, self.backbone, self._ledger = head, backbone, Ledger(head.centers, head.sharded)
        head._has_optimizer = True
        weakref.finalize(self, self._ledger.release)  # an old loss's graph would keep the ledger alive
        _watch_other_optimizers()
        super().__init__([head.centers, self._ledger.gauge.parameter], defaults)
        self._link()

    def _take_settings(self, group: dict[str, Any]) -> None:
        self.param_groups[0].update({name: value for name, value in group.items() if name != "params"})

    def _link(self) -> None:
        """Share the backbone optimizer's groups, so that a scheduler on this one sets their rates too."""
        self.param_groups[1:] = self.backbone.param_groups if self.backbone else []

    def _own_state(self) -> dict[str, Tensor]:
        """The centres' state, cut to their slice if it dates from before the process group."""
        shard, state = self.head._settle(), self.state[self.head.centers]
        for name, value in state.items():
            if shard.ranks > 1 and (own := shard.cut(value)) is not value:
                state[name] = own.clone()
        return state

    def _moment(self, name: str) -> Tensor:
        centers = self.head.centers
        if name not in (state := self._own_state()):
            state[name] = centers.new_zeros(centers.shape)
        return state[name]

    @abstractmethod
    def _step_centers(self, gradient: Gradient | None, dense: Tensor | None) -> None:
        """Step by the sum of the two, of which at least one is given."""

    def _each_chunk(
        self, gradient: Gradient | None, dense: Tensor | None, *moments: Tensor
    ) -> Iterator[list[Tensor]]:
        """Yield a chunk's gradient, centres and ``moments`` to change in place. Sampled rows are put back."""
        centers = self.head.centers
        if gradient:
            rows, chunks = gradient.rows, gradient.for_centers()
        else:
            rows, step = Rows(centers), max(_NUMBERS_A_CHUNK // centers.shape[1], 1)
            slices = (slice(start, min(start + step, rows.size)) for start in range(0, rows.size, step))
            chunks = ((chunk, torch.zeros_like(centers[chunk])) for chunk in slices)
        for chunk, total in chunks:
            parts = [rows.take(chunk, whole) for whole in (centers, *moments)]
            yield [total if dense is None else total.add_(dense[chunk]), *parts]
            if rows.index is not None:
                for whole, part in zip((centers, *moments), parts, strict=True):
                    whole.index_copy_(0, rows.index[chunk], part)
        self._ledger.note_step(with_units=False)


@functools.cache
def _watch_other_optimizers() -> None:
    """From now on, refuse the step of an optimizer that has centres whose gradient went to one of ours."""

    def check(optimizer: Optimizer, *_: Any) -> None:
        if isinstance(optimizer, CenterOptimizer) or not (waiting := Ledger.waiting()):
            return
        if any(
            id(p) in waiting and p.grad is None for group in optimizer.param_groups for p in group["params"]
        ):
            raise RuntimeError(
                f"{type(optimizer).__name__} would not train the class centres, as an earlier CenterSGD or "
                "CenterAdamW still takes their gradient. Call that optimizer's release() first."
            )

    register_optimizer_step_pre_hook(check)
