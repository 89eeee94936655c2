"""A head's class centres: their allocation, their slices under DDP, and the classes that they rank."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._compat.torch import DDP_IGNORED, ModuleWithHooks
from ..ops.checks import check_count, check_flag, check_number
from ..ops.margin_softmax.loss import check_head_inputs, cosines
from ..ops.margin_softmax.memory import check_memory
from ..ops.margin_softmax.sharded import GlobalBatch
from ..ops.shards import Shard, rank_and_world_size
from ..seeding import seeded_generator

_INIT_STD = 0.01
_CHUNK_NUMEL = 2**24
_MAX_WHOLE_NUMEL = 2**28  # a larger sharded head draws only its own, once it knows its rank
_SHARDED = "_sharded_parameters"  # the attribute in which a module lists those, its children's among them


class ClassCenters(ModuleWithHooks):
    """The base of :class:`fulgurite.MarginSoftmaxLoss`, which documents the arguments.

    Lightning builds a model before its process group. So a sharded head takes its slice when it is first
    moved, loaded, saved, called or given to an optimizer within a group. Until then a large one is empty.
    """

    def __init__(
        self, num_classes: int, embedding_size: int, *, scale: float, sub_centers: int, sharded: bool
    ) -> None:
        super().__init__()
        check_count("num_classes", num_classes)
        check_count("embedding_size", embedding_size)
        check_count("sub_centers", sub_centers)
        check_number("scale", scale, above=0)
        check_flag("sharded", sharded)
        self.num_classes, self.embedding_size = int(num_classes), int(embedding_size)
        self.scale, self.sub_centers, self.sharded = float(scale), int(sub_centers), bool(sharded)
        self.centers = nn.Parameter(torch.empty(0, self.embedding_size))
        self._shard: Shard | None = None
        if sharded:
            _hide_from_ddp_in_parents()
            setattr(self, _SHARDED, ["centers"])
        if not sharded or self._is_small() or rank_and_world_size()[1] > 1:
            self._ensure_shard()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A head that an earlier release pickled whole may lack the attributes of shards and sub-centres."""
        super().__setstate__(
            {"sub_centers": 1, "sharded": False, "_shard": Shard(state["num_classes"], 1)} | state
        )
        if self.sharded:
            _hide_from_ddp_in_parents()

    @property
    def local_classes(self) -> range:
        """The classes whose centres this rank holds."""
        shard = self._ensure_shard()
        return range(shard.start, shard.start + shard.size)

    def reset_parameters(self) -> None:
        if (shard := self._shard) is None:
            return
        if shard.world_size == 1 or self.centers.is_meta:
            nn.init.normal_(self.centers, std=_INIT_STD)
        elif self._is_small():  # as one process would draw them
            whole = self.centers.new_empty(shard.total_rows, self.embedding_size)
            with torch.no_grad():
                self.centers.copy_(shard.local_rows(whole.normal_(std=_INIT_STD)))
        else:  # ranks that share a seed must not draw the same rows
            generator = seeded_generator(self.centers.device, int(torch.randint(2**62, ())), shard.rank)
            nn.init.normal_(self.centers, std=_INIT_STD, generator=generator)

    def logits(self, embeddings: Tensor) -> Tensor:
        """Give the scaled cosines without a margin, ``[B, num_classes]``; if sharded, without a gradient."""
        shard = self._ensure_shard()
        check_head_inputs(embeddings, self.centers)
        if shard.world_size == 1:
            return self.scale * cosines(embeddings, self.centers, shard.sub_centers)
        with torch.no_grad():
            global_batch = GlobalBatch.agree(shard, len(embeddings))
            own = cosines(global_batch.gather(embeddings, 0), self.centers, shard.sub_centers)
            whole = nn.functional.pad(own, (shard.start, shard.classes - shard.start - shard.size))
            dist.all_reduce(whole)
            return self.scale * whole[global_batch.own]

    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Give what ``logits(embeddings).topk(k)`` would, in memory that does not grow with the classes.

        Returns:
            The logits and their classes, best first, each ``[B, k]``.
        """
        shard = self._ensure_shard()
        check_head_inputs(embeddings, self.centers)
        check_count("k", k)
        check_number("k", k, at_most=self.num_classes)
        if shard.world_size == 1:
            scores, classes = self._local_topk(embeddings, k, shard)
        else:
            global_batch = GlobalBatch.agree(shard, len(embeddings))
            all_results = global_batch._replace(padded_size=shard.world_size * global_batch.padded_size)
            scores, classes = (
                all_results.gather(part, 0)
                .unflatten(0, (shard.world_size, -1))[:, global_batch.own]
                .movedim(0, 1)
                .flatten(1)
                for part in self._local_topk(global_batch.gather(embeddings, 0), k, shard)
            )
            scores, order = scores.topk(k)
            classes = classes.gather(1, order)
        return torch.return_types.topk((self.scale * scores, classes))

    def _local_topk(self, embeddings: Tensor, k: int, shard: Shard) -> tuple[Tensor, Tensor]:
        """The largest cosines among this rank's classes, padded with −∞ if those are fewer than ``k``."""
        step = max(_CHUNK_NUMEL // max(embeddings.shape) // shard.sub_centers, k)
        best = embeddings.new_full((len(embeddings), k), -torch.inf)
        classes = torch.zeros_like(best, dtype=torch.int64)
        for start in range(0, len(self.centers) // shard.sub_centers, step):
            chunk = self.centers[start * shard.sub_centers : (start + step) * shard.sub_centers]
            scores = cosines(embeddings, chunk, shard.sub_centers)
            scores, positions = scores.topk(min(k, scores.shape[1]))
            best, order = torch.cat([best, scores], 1).topk(k)
            classes = torch.cat([classes, positions + (shard.start + start)], 1).gather(1, order)
        return best, classes

    def _is_small(self) -> bool:
        return self.num_classes * self.sub_centers * self.embedding_size <= _MAX_WHOLE_NUMEL

    def _ensure_shard(self) -> Shard:
        """Hold the rows that this process should, drawing them if that is still to do."""
        if self._shard and (not self.sharded or self._shard.world_size > 1):
            return self._shard
        shard = Shard(self.num_classes, self.sub_centers, *(rank_and_world_size() if self.sharded else ()))
        if shard.classes < shard.world_size:
            raise ValueError(f"{shard.classes} classes cannot be sharded over {shard.world_size} ranks.")
        if shard != self._shard:
            with torch.inference_mode(self.centers.is_inference()):  # the first call may be a validation's
                self._allocate(shard)
        return shard

    def _allocate(self, shard: Shard) -> None:
        held, rows = self.centers.data, shard.size * shard.sub_centers
        if self._shard is None:
            check_memory(rows, self.embedding_size, held.element_size(), held.device, "by themselves")
            self.centers.data, self._shard = held.new_empty(rows, self.embedding_size), shard
            self.reset_parameters()
        else:
            self.centers.data, self.centers.grad, self._shard = shard.local_rows(held).clone(), None, shard

    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        if self._shard is None:  # so that they are drawn where they are going
            device = self.centers.device
            super()._convert(fn, recurse)
            if (
                self.centers.device != device or rank_and_world_size()[1] > 1
            ):  # not for a mere dtype or layout
                self._ensure_shard()
            return self
        self._ensure_shard()
        like = fn(self.centers.new_empty(0, 0))
        check_memory(
            len(self.centers), self.embedding_size, like.element_size(), like.device, "by themselves"
        )
        return super()._convert(fn, recurse)

    def _save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        shard = self._ensure_shard()
        super()._save(state, prefix, keep_vars)
        if shard.world_size > 1:
            state[f"{prefix}centers"] = shard.gather_rows(state[f"{prefix}centers"])

    def _load(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        shard = self._ensure_shard()
        if shard.world_size > 1 and isinstance(saved := state.get(f"{prefix}centers"), Tensor):
            whole = [shard.total_rows, self.embedding_size]
            if list(saved.shape) != whole and not shard.rank:  # the others' state_dict() has just a slice
                *_, errors = rest
                errors.append(f"{prefix}centers were saved as {list(saved.shape)}; all ranks' are {whole}.")
            state[f"{prefix}centers"] = shard.local_rows(saved)
        super()._load(state, prefix, *rest)


@functools.cache
def _hide_from_ddp_in_parents() -> None:
    """From now on, a module that adopts a sharded head lists its centres among what DDP must leave alone."""

    def propagate(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        names = [f"{name}.{inner}" for inner in getattr(child, "__dict__", {}).get(_SHARDED, ())]
        replaced = [each for each in vars(parent).get(_SHARDED, ()) if each.startswith(f"{name}.")]
        for key in (_SHARDED, DDP_IGNORED) if names or replaced else ():
            listed = inspect.getattr_static(parent, key, ())  # torch.compile's wrapper is only half built
            vars(parent)[key] = [each for each in listed if each not in replaced] + names

    register_module_module_registration_hook(propagate)
