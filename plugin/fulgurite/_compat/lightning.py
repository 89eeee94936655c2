"""What we need of Lightning's loops, connectors and launcher, and it has no public name for."""

import signal
import subprocess
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def _epoch_loop(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop


def completed_batches(trainer: Trainer) -> tuple[int, int]:
    """The training batches that are done, in the whole run and in this epoch."""
    progress = _epoch_loop(trainer).batch_progress
    return progress.total.completed, progress.current.completed


def started_epochs(trainer: Trainer) -> int:
    """The latest epoch, from 1. ``current_epoch`` has moved on by the time of ``on_train_end``."""
    return trainer.fit_loop.epoch_progress.current.started  # type: ignore[attr-defined]


def set_max_epochs(trainer: Trainer, epochs: int) -> None:
    """``trainer.max_epochs`` has no setter."""
    trainer.fit_loop.max_epochs = epochs


def count_training_batches(trainer: Trainer) -> int:
    """``trainer.num_training_batches``, which is not yet set while the optimizers are configured."""
    trainer.fit_loop.setup_data()
    return int(trainer.num_training_batches)


def is_stopping(trainer: Trainer) -> bool:
    """Whether ``trainer.should_stop`` is set, and ``min_epochs`` and ``min_steps`` allow it."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning validates after the training batch just finished."""
    return _epoch_loop(trainer)._should_check_val_fx(trainer.fit_loop._data_fetcher)


def run_validation(trainer: Trainer) -> None:
    """Validate within ``fit``, outside Lightning's schedule."""
    loop = _epoch_loop(trainer).val_loop
    trainer.validating, loop.restarting = True, False
    loop.run()
    trainer.training, loop._has_run = True, False  # as after any restart


def call_before_fit_loop(trainer: Trainer, hook: Callable[[], None]) -> None:
    """Call ``hook`` once all state is restored. Lightning has no hook there if no step is left."""
    run = trainer.fit_loop.run

    def hook_and_run() -> None:
        hook()
        run()

    trainer.fit_loop.run = hook_and_run  # type: ignore[method-assign]


def call_after_step_logging(trainer: Trainer, hook: Callable[[], None]) -> None:
    """Call ``hook`` after each training batch, once the loggers have it. ``on_train_batch_end`` is before."""
    connector = trainer._logger_connector
    log = connector.update_train_step_metrics

    def log_and_hook() -> None:
        log()
        hook()

    connector.update_train_step_metrics = log_and_hook  # type: ignore[method-assign]


def align_logging_step(trainer: Trainer) -> None:
    """Make ``log_every_n_steps`` count ``global_step``. Lightning's own count slips when it resumes."""
    _epoch_loop(trainer)._batches_that_stepped = trainer.global_step


def drop_step_metrics(trainer: Trainer, names: Iterable[str]) -> None:
    """Keep what was logged in ``on_train_batch_end`` from reaching the loggers again at a later step."""
    for name in names:
        _epoch_loop(trainer)._results.pop(f"on_train_batch_end.{name}", None)


def set_logged_batch_size(trainer: Any, size: int) -> None:
    """Weigh this batch so in ``self.log``. Lightning takes a list's first image for the batch, and gets 3."""
    trainer._results.batch_size = size


def reposition(checkpoint: dict[str, Any], old_length: int, new_length: int) -> tuple[int, int]:
    """Set a checkpoint's counters to the end of its latest batch, before Lightning restores them.

    Lightning loses count if it was saved within a batch's or an epoch's closing hooks. If the length of an
    epoch, in batches, has changed, the counters move to the same share of the same epoch.

    Returns:
        The whole epochs that are done, and the further batches.
    """
    loop = checkpoint["loops"]["fit_loop"]
    for counter in loop["epoch_progress"].values():
        if counter["processed"] == counter["started"] > 0:
            counter["processed"] = counter["completed"] = counter["started"] - 1
    total, current = (loop["epoch_loop.batch_progress"][scope] for scope in ("total", "current"))
    epochs = (total["processed"] - current["processed"]) // old_length
    batches = current["processed"] * new_length // old_length
    total.update(dict.fromkeys(total, epochs * new_length + batches))
    current.update(dict.fromkeys(current, batches))
    return epochs, batches


def skip_finished_epoch(trainer: Trainer) -> None:
    """Resumed at an epoch's end with no validation due, Lightning would go past ``limit_train_batches``."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    if completed_batches(trainer)[1] >= trainer.num_training_batches:
        fetcher.done = True


def disable_sigterm_handling(trainer: Trainer) -> None:
    """Lightning's handler starts a collective in mid-step, and its check waits for the GPU at every step."""
    if callable(signal.getsignal(signal.SIGTERM)):  # which Lightning calls after its own
        trainer._signal_connector._sigterm_notifier_fn = lambda *_: None  # type: ignore[method-assign]
    _epoch_loop(trainer)._broadcast_sigterm_tensor = lambda: None


def disable_checkpoint_search(trainer: Any) -> None:
    """Under SLURM, Lightning would load any ``hpc_ckpt_N.ckpt`` in the working folder, whoever wrote it."""
    trainer._checkpoint_connector._select_ckpt_path = lambda _stage, path, **_: path


def build_ddp_on_current_stream(trainer: Trainer) -> None:
    """Lightning builds ``DistributedDataParallel`` on a new CUDA stream, for those who capture whole steps.

    DDP keeps each parameter's AccumulateGrad node, and a node keeps the stream that it was made on. So every
    gradient would cross streams, with a wait each time, and torch warns of the mismatch.
    """
    strategy: Any = trainer.strategy

    def wrap(model: nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(model, strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)

    if type(strategy) is DDPStrategy:
        strategy._setup_model = wrap  # type: ignore[method-assign]


def find_unused_parameters(trainer: Trainer) -> None:
    """Let a step leave some parameters without a gradient, if Lightning has chosen DDP by name."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def set_process_group_timeout(trainer: Any, timeout: timedelta) -> None:
    """For whichever strategy Lightning has chosen by name."""
    trainer.strategy._timeout = timeout


def launches_scripts(trainer: Trainer) -> bool:
    """Whether each rank runs the whole command, as under ``strategy=ddp``."""
    return hasattr(trainer.strategy.launcher, "procs")


def adopt_ranks(
    trainer: Trainer, launching: Callable[[list[subprocess.Popen]], AbstractContextManager[None]]
) -> None:
    """Take over the processes that Lightning starts. It would kill this one as soon as any of them ends.

    ``launching`` is entered around their start, with a list that holds them when it is left.
    """
    launcher: Any = trainer.strategy.launcher
    launch = launcher._call_children_scripts

    def launch_and_hand_over() -> None:
        processes: list[subprocess.Popen] = []
        with launching(processes):
            try:
                launch()
            finally:
                processes += launcher.procs
                launcher.procs = []

    launcher._call_children_scripts = launch_and_hand_over


class UncheckedSLURMEnvironment(SLURMEnvironment):
    """Accepts any job. Lightning's checks raise in commands that use one device too."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass

    @staticmethod
    def _validate_srun_variables() -> None:
        pass
