"""How long the ranks wait for each other: ``ddp_timeout_minutes``, but without a limit while one reads data.

They connect before they read it, over a gloo group of their own. A rank that never starts then runs into
the timeout, one that ends closes its connection, and one that is only slow is waited for.
"""

import os
import time
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from lightning import Callback, Trainer

from fulgurite._compat.lightning import launches_scripts, set_process_group_timeout
from fulgurite.ops.shards import host_group

from ...config.instantiate import blame
from ...errors import UserError

_NO_LIMIT = timedelta(days=365)
_POLL_SECONDS = 0.05


class Rendezvous(Callback):
    """Call ``before_reading`` and ``after_reading`` on every rank, and give the Trainer this callback."""

    def __init__(self, trainer: Trainer, minutes: float) -> None:
        self._minutes = minutes
        self._timeout = timedelta(seconds=min(60 * minutes, _NO_LIMIT.total_seconds()))
        self._strategy = cast(Any, trainer.strategy)
        set_process_group_timeout(trainer, self._timeout)
        self._is_needed = trainer.world_size > 1 and launches_scripts(trainer)
        self._group: Any = None

    def before_reading(self) -> None:
        """Alone on one machine, the first rank reads before it starts the others, who find its caches."""
        strategy = self._strategy
        if self._is_needed and (
            strategy.num_nodes > 1 or strategy.cluster_environment.creates_processes_externally
        ):
            self._connect()

    def after_reading(self) -> None:
        """Wait until all ranks have read their data."""
        if self._is_needed and self._group is None:
            self._connect()
        if self._group is not None:
            options = dist.BarrierOptions()
            options.timeout = _NO_LIMIT
            barrier = self._group.barrier(options)
            while not barrier.is_completed():  # wait() would be deaf to signals
                time.sleep(_POLL_SECONDS)
            barrier.wait()

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._is_needed:
            host_group().set_timeout(self._timeout)  # a new group has torch's default, not the first group's

    def _connect(self) -> None:
        cluster = self._strategy.cluster_environment
        with blame("trainer"):
            cluster.validate_settings(self._strategy.num_processes, self._strategy.num_nodes)
        if dist.is_initialized():  # by an earlier command of this process
            return
        if not cluster.creates_processes_externally:
            self._strategy.launcher.launch(lambda: None)
        rank, ranks = cluster.global_rank(), cluster.world_size()
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        try:
            # Lightning's group will share this store's server, which lives as long as our group does.
            store, _, _ = next(dist.rendezvous("env://", rank, ranks, timeout=self._timeout))
            self._group = dist.ProcessGroupGloo(
                dist.PrefixStore("reading", store), rank, ranks, self._timeout
            )
        except RuntimeError as error:
            raise UserError(
                f"The {ranks} ranks did not meet at {cluster.main_address}:{cluster.main_port}: "
                f"{str(error).splitlines()[0]}\n"
                "Check that all were started, and MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME. "
                f"If they are slow to start, raise ddp_timeout_minutes (now {self._minutes})."
            ) from error
