"""What the centres' optimizers share: taking the gradient, wrapping the backbone's optimizer, and saving."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._compat.optim import hooked_on_demand
from ..losses.margin import MarginSoftmaxLoss
from ..ops.checks import check_flag
from ..ops.margin_softmax.chunk_loop import CenterRows
from ..ops.margin_softmax.low_rank_grad import PendingGradients, SummedGradient
from ..ops.margin_softmax.memory import check_memory, training_bytes
from .guard import guard_other_optimizers, refuse_foreign_step
from .state import Group, split_groups

_CHUNK_NUMEL = 2**25


class CenterOptimizer(Optimizer, ABC):
    """``param_groups[0]`` is the centres', and the others are the backbone optimizer's own.

    From ``backward()`` to ``step()`` that first group also lists a proxy of one number, by which a loss
    scaler reaches the centres' gradient.
    """

    _torch_optimizer: ClassVar[Callable[..., Optimizer]]  # torch's optimizer with the same result
    _fixed: ClassVar[dict[str, Any]]  # its settings that would change that result, at their defaults

    def __init__(
        self,
        head: MarginSoftmaxLoss,
        defaults: dict[str, Any],
        backbone: Optimizer | None,
        moments: int,
        sparse: bool,
        moment_dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(head, MarginSoftmaxLoss):
            raise TypeError(f"head must be a MarginSoftmaxLoss itself, got {type(head).__name__}.")
        if backbone is not None and not isinstance(backbone, Optimizer):
            raise TypeError(f"backbone must be the backbone's optimizer, got {type(backbone).__name__}.")
        check_flag("sparse", sparse)
        head._ensure_shard()
        centers = head.centers
        if backbone and any(p is centers for group in backbone.param_groups for p in group["params"]):
            raise ValueError(
                "The backbone's optimizer also has the centres. Give it the other parameters only."
            )
        copies = moments * (moment_dtype or centers.dtype).itemsize / centers.itemsize
        cost = training_bytes(copies, head.sample_rate, centers.device, centers.itemsize)
        check_memory(
            len(centers), head.embedding_size, cost, centers.device, f"to train with {type(self).__name__}"
        )
        self._attach(head, defaults, backbone)
        self.sparse, self._moment_dtype = sparse, moment_dtype

    @property
    def backbone(self) -> Optimizer | None:
        """The optimizer of all other parameters."""
        return self._backbone[0]

    @property
    def param_groups(self) -> list[Group]:
        """The backbone optimizer's are shared, so that a scheduler on this one sets their rates too."""
        if self._groups:
            self._groups[1:] = self.backbone.param_groups if self.backbone else []
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        """Lightning's fine-tuning callbacks assign them when they resume."""
        if not self._groups:
            return
        own, *others = groups
        if not own["params"] or own["params"][0] is not self.head.centers:
            raise ValueError(f"The first of {type(self).__name__}'s param_groups must be the centres'.")
        self._update_settings(own)
        if self.backbone:
            self.backbone.param_groups = others
        else:
            for group in others:
                self.add_param_group(group)

    def __getstate__(self) -> dict[str, Any]:
        settings = {"sparse": self.sparse, "moment_dtype": self._moment_dtype}
        return super().__getstate__() | {"head": self.head, "backbone": self.backbone} | settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._attach(state["head"], state["defaults"], state["backbone"])
        self.state, self.sparse = state["state"], state.get("sparse", True)
        self._moment_dtype = state.get("moment_dtype")
        self._update_settings(state["param_groups"][0])

    def release(self) -> None:
        """Let the head form a ``.grad`` again, for another optimizer. Deleting this one does too."""
        self._pending.release()
        self.head._has_optimizer = PendingGradients.of(self.head.centers) is not None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Give it to the backbone's optimizer; if there is none, to torch's with this one's settings."""
        if not self._groups:
            super().add_param_group(param_group)
        elif self.backbone:
            self.backbone.add_param_group(param_group)
        else:
            self._backbone[0] = type(self)._torch_optimizer([param_group], **self.defaults)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.clear()
        self.head.centers.grad = None
        if self.backbone:
            self.backbone.zero_grad(set_to_none)

    @hooked_on_demand(refuse_foreign_step)
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the backbone and the centres. The centres' gradient is used up."""
        centers, loss = self.head.centers, None
        if PendingGradients.of(centers) is not self._pending:
            raise RuntimeError(f"This {type(self).__name__} was released, or a newer one has taken its head.")
        if closure:
            with torch.enable_grad():
                loss = closure()
        if backbone := self.backbone:
            backbone.step()
        parts, dense = self._pending.take(), centers.grad  # the latter from another loss, or from DDP
        if dense is not None and parts and dist.is_available() and dist.is_initialized():
            dense = dense if dense.any() else None  # DDP on one rank leaves zeros, which would decay all rows
        if parts or dense is not None:
            self._step_centers(SummedGradient(parts, all_rows=dense is not None) if parts else None, dense)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the centres numbered last. If they are sharded, rank 0 gets all their state."""
        inner = self.backbone.state_dict() if self.backbone else {"state": {}, "param_groups": []}
        center_key = sum(len(group["params"]) for group in inner["param_groups"])
        shard = self.head._ensure_shard()
        state = {
            name: shard.gather_rows(value) if value.dim() == 2 else value.cpu()
            for name, value in self._local_state().items()
        }
        own = self._torch_defaults() | self.param_groups[0] | {"params": [center_key]}
        return inner | {
            "state": inner["state"] | ({center_key: state} if state else {}),
            "param_groups": [own, *inner["param_groups"]],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's rows of a state that any number of ranks saved, or torch's optimizer did."""
        centers, shard, kind = self.head.centers, self.head._ensure_shard(), type(self).__name__
        shapes = (shard.total_rows, centers.shape[1]), centers.shape
        own, *others = split_groups(state_dict, shapes, self.param_groups[1:])
        if missing := self.defaults.keys() - own:
            raise ValueError(f"This is not the state of a {kind}: it has no {', '.join(sorted(missing))}.")
        for name, value in self._fixed.items():
            if own.get(name, value) != value:
                raise ValueError(f"The state was saved with {name}={own[name]}, which {kind} does not have.")
        states = dict(state_dict["state"])
        saved = states.pop(own["params"][0], {})
        state = {name: shard.local_rows(value) for name, value in saved.items() if value is not None}
        if self.backbone:
            self.backbone.load_state_dict(state_dict | {"state": states, "param_groups": others})
        self.state.clear()
        dtype = self._moment_dtype or centers.dtype
        self.state[centers] = {
            name: value.to(centers.device, dtype if value.dim() else None, copy=True).contiguous()
            for name, value in state.items()
        }
        unused = self._torch_defaults().keys() - self.defaults.keys()
        self._update_settings({name: value for name, value in own.items() if name not in unused})

    def _attach(self, head: MarginSoftmaxLoss, defaults: dict[str, Any], backbone: Optimizer | None) -> None:
        self.head, self._pending = head, PendingGradients(head.centers, head.sharded)
        # Lists, so that what is changed through Lightning's wrapper of an optimizer reaches the optimizer.
        self._backbone, self._groups = [backbone], list[Group]()
        head._has_optimizer = True
        weakref.finalize(self, self._pending.release)  # an old loss's graph would keep it alive
        guard_other_optimizers()
        super().__init__([head.centers], defaults)
        self.param_groups[0]["params"] = self._pending.params

    def _torch_defaults(self) -> dict[str, Any]:
        """Every setting that torch's optimizer expects in a group."""
        return type(self)._torch_optimizer([torch.empty(0, device="cpu")]).defaults

    def _update_settings(self, group: Group) -> None:
        self.param_groups[0].update({name: value for name, value in group.items() if name != "params"})

    def _local_state(self) -> dict[str, Tensor]:
        """The centres' state, cut to their slice if it dates from before the process group."""
        shard, state = self.head._ensure_shard(), self.state[self.head.centers]
        for name, value in state.items() if shard.world_size > 1 else ():
            if (own := shard.local_rows(value)) is not value:
                state[name] = own.clone()
        return state

    def _moment(self, name: str) -> Tensor:
        if name not in (state := self._local_state()):
            state[name] = self.head.centers.new_zeros(self.head.centers.shape, dtype=self._moment_dtype)
        return state[name]

    @abstractmethod
    def _step_centers(self, gradient: SummedGradient | None, dense: Tensor | None) -> None:
        """Step by the sum of the two, of which at least one is given. Autograd may be recording."""

    def _each_chunk(
        self, gradient: SummedGradient | None, dense: Tensor | None, *moments: Tensor
    ) -> Iterator[list[Tensor]]:
        """Yield a chunk's gradient, centres and ``moments`` to change in place. Sampled rows are put back."""
        tensors = self.head.centers, *moments
        for rows, chunk, total in self._gradient_chunks(gradient):
            parts = [rows.take(chunk, tensor) for tensor in tensors]
            yield [total if dense is None else total.add_(dense[chunk]), *parts]
            if rows.index is not None:
                for tensor, part in zip(tensors, parts, strict=True):
                    tensor.index_copy_(0, rows.index[chunk], part)
        self._pending.after_step(cache_updated=False)

    def _gradient_chunks(self, gradient: SummedGradient | None) -> Iterator[tuple[CenterRows, slice, Tensor]]:
        """All rows that a step changes, with their share of ``gradient``."""
        centers = self.head.centers
        if gradient:
            yield from ((gradient.rows, *each) for each in gradient.for_centers())
        if rest := self._unsampled(gradient) if gradient else CenterRows(centers):
            step = max(_CHUNK_NUMEL // centers.shape[1], 1)
            for start in range(0, rest.size, step):
                size = min(step, rest.size - start)
                yield rest, slice(start, start + size), centers.new_zeros(size, centers.shape[1])

    def _unsampled(self, gradient: SummedGradient) -> CenterRows | None:
        """The rows outside the sample, if there are any and they are to step by a gradient of zero."""
        centers, index = self._pending.centers, gradient.rows.index
        if self.sparse or index is None or len(index) == len(centers):
            return None
        is_sampled = index.new_zeros(len(centers), dtype=torch.uint8).index_fill_(0, index, 1)
        others = is_sampled.argsort(stable=True)[: len(centers) - len(index)]  # nonzero() would sync
        return CenterRows(centers, index=others)
