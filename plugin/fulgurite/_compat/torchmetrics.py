"""The base of metrics that need the rows of every batch and rank, built on torchmetrics' private hooks."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric


class GatheredMetric(Metric):
    """Keeps a list of 1-D tensors for each of ``_state_dtypes``. Ranks may hold any number, or none."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    _state_dtypes: ClassVar[Mapping[str, torch.dtype]]
    _vectors: ClassVar[tuple[str, ...]] = ()  # results that have one dimension even with one entry

    def __init__(self, **kwargs: Any) -> None:
        # A rank with no new rows would answer from its cache while the others wait for it to gather.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        for name in self._state_dtypes:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def _add_batch(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Call ``update`` for ``forward``, and give the rows that it added to each state.

        A ``MetricCollection`` lets metrics share their lists, yet calls the ``forward`` of each. So the rows
        go into new lists, as in torchmetrics' own ``forward``.
        """
        for name in self._state_dtypes:
            setattr(self, name, list(getattr(self, name)))
        self.update(*args, **kwargs)
        return [getattr(self, name)[-1] for name in self._state_dtypes]

    @contextmanager
    def sync_context(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Give each rank its own rows back even if ``compute`` refuses the gathered ones."""
        with super().sync_context(*args, **kwargs):
            try:
                yield
            except ValueError:
                self.unsync(should_unsync=self._is_synced)
                raise

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        """Gather all ranks' rows. Left to torchmetrics, an empty rank would send the wrong dtypes."""
        for name, dtype in self._state_dtypes.items():
            if len(getattr(self, name)) == 0:
                setattr(self, name, [torch.empty(0, dtype=dtype, device=self.device)])
        super()._sync_dist(*args, **kwargs)

    def _wrap_compute(self, compute: Callable) -> Callable:
        """Undo torchmetrics' squeezing of ``_vectors``."""
        squeezing = super()._wrap_compute(compute)

        @functools.wraps(compute)
        def wrapped() -> dict[str, Tensor]:
            result = squeezing()
            return result | {name: result[name].reshape(-1) for name in self._vectors}

        return wrapped
