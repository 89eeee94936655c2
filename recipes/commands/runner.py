"""Carry out one job: check everything, claim the folder, train or evaluate, sum up."""

import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..checkpoints.checkpoint import read_step, write_start
from ..config.planning import Plan
from ..errors import Stopped, UserError
from ..system import out_of_memory, signals
from ..system.console import console
from ..system.lock import locked
from ..system.output_folder import (
    CHECKPOINTS,
    LAST,
    START,
    Claim,
    atomic_copy,
    refuse_if_taken,
    remove_leftovers,
    resume_command,
)
from ..tracking.run_logger import RunLogger
from ..tracking.wandb_run import prepare_wandb
from ..training.acceleration import check_built_precision, check_precision
from ..training.callbacks.checkpointing import RunCheckpoints
from ..training.callbacks.configured import CallbackChecks, build_callbacks, find_callbacks
from ..training.callbacks.divergence import Diverged, DivergenceGuard
from ..training.callbacks.reporting import Reporter
from ..training.callbacks.train_metrics import TrainMetrics
from ..training.distributed.launch import OtherRanks
from ..training.distributed.rendezvous import Rendezvous
from ..training.distributed.slurm import check_tasks
from ..training.image_task import ImageTask
from ..training.parts import Parts
from ..training.trainer import build_trainer
from . import requeue
from .sweep_job import report_score

_LIMITS = "trainer.max_epochs, max_steps or max_time"
_KILLED_IN_WANDB = 255  # the exit code that it shows as stopped by the user, not as failed


def run(plan: Plan) -> None:
    """Every rank runs this; only the first one writes or prints."""
    started = time.perf_counter()
    job = requeue.JobCommand(plan.command, plan.overrides)
    if before_requeue := job.earlier_folder(plan):
        plan = job.continued(plan, before_requeue)
    with console(), threads(plan.config["cpu_threads"]), ExitStack() as held:
        trainer = build_trainer(plan.config["trainer"])
        check_tasks(trainer)
        others = OtherRanks(trainer, plan.memory_advice)
        held.callback(others.end)
        rendezvous = Rendezvous(trainer, plan.config["ddp_timeout_minutes"])
        rendezvous.before_reading()
        asked = Path(plan.config["output_dir"]) if plan.config["output_dir"] else None
        continued, later_step = _continued_folder(plan, asked), None
        if continued and trainer.is_global_zero:  # now, rather than after reading the data
            held.enter_context(locked(continued))
            later_step = _later_step(plan, continued)
        elif asked and not before_requeue and trainer.is_global_zero:
            refuse_if_taken(asked)
        if trainer.is_global_zero:
            prepare_wandb(plan)
        factories = find_callbacks(plan)

        parts = assemble_parts(plan, trainer)
        trainer.logger = logger = RunLogger(trainer)
        checkpoints = RunCheckpoints(plan, parts, logger)
        checkpoints.later_step = later_step
        reporter = Reporter(parts, logger, same_validation=checkpoints.same_validation)
        chosen = build_callbacks(factories, plan, trainer, parts.task)
        checks = CallbackChecks(chosen, same_validation=checkpoints.same_validation)
        callbacks = [*chosen, reporter]
        if plan.command == "train":
            callbacks = [DivergenceGuard(), TrainMetrics(), checks, *callbacks, checkpoints]
        trainer.callbacks += [rendezvous, *parts.callbacks, *callbacks]  # type: ignore[attr-defined]
        execute = partial(_execute, plan, trainer, parts, others, rendezvous)
        if not trainer.is_global_zero:
            _run_other_rank(execute)
            return

        def has_done_nothing() -> bool:
            return not reporter.has_trained and checkpoints.saved_step is None

        label = plan.config["recipe"] + ("" if plan.command == "train" else f"-{plan.command}")
        claim = None if continued else Claim(asked, label, again=bool(before_requeue))
        checkpoints.folder = folder = claim.path if claim else continued or Path()
        try:
            if claim:
                held.enter_context(locked(folder))
            job.mark(folder)
            _start(plan, trainer, parts, logger, folder, continues=claim is None)
            execute()
            if plan.command == "train" and plan.checkpoint and has_done_nothing():
                limit = "the patience" if checks.stopping_reasons() else _LIMITS
                print(f"That run had finished. To go on, raise {limit}.")
                if claim:
                    atomic_copy(plan.checkpoint.path, folder / CHECKPOINTS / LAST)
            reporter.save_metrics()
            written = parts.finish(folder) if parts.finish and plan.command == "train" else []
        except BaseException as error:
            status = _signal_status(error)
            logger.close(_KILLED_IN_WANDB if status else 1)
            if plan.command == "train" and requeue.is_asked_for(status):
                requeue.requeue(has_saved=checkpoints.saved_step is not None)
            # A scheduler's signal is followed by resume=, and anything else by a corrected command.
            is_preempted = status not in (0, 128 + signal.SIGINT) and resume_command(folder) is not None
            if claim and has_done_nothing() and not is_preempted:
                claim.give_up()
            _raise_with_resume_hint(error, plan, checkpoints)
        logger.close(0)
    task = parts.task
    score = checkpoints.best if plan.command == "train" else logger.metrics.get(task.monitor)
    report_score(task.monitor, task.monitor_mode, score)
    lines = [*checks.stopping_reasons(), *reporter.summary(), *written, f"Results in {folder}"]
    print(f"\nDone in {time.perf_counter() - started:.0f} s", *lines, sep="\n  ")


def _run_other_rank(execute: Callable[[], None]) -> None:
    """The work of the other ranks."""
    try:
        execute()
    except Diverged:  # the first rank says so
        raise Stopped(1) from None
    except Stopped as stop:
        if not requeue.is_asked_for(stop.status):  # else srun could kill the rank that is to requeue
            raise


def _start(
    plan: Plan, trainer: Trainer, parts: Parts, logger: RunLogger, folder: Path, *, continues: bool
) -> None:
    """Write the files that a run starts with, and say what it will do."""
    resumed = plan.checkpoint if plan.command == "train" else None
    if continues:
        remove_leftovers(folder)
    if plan.restarts:
        print(f"{plan.restarts} has no checkpoint yet, so the run starts again from its first step.")
    if resumed and (folder / CHECKPOINTS / LAST).exists():
        (folder / START).unlink(missing_ok=True)
    if plan.command == "train" and not resumed:
        write_start(folder, plan.config["recipe"], plan.saved())
    if parts.save:
        parts.save(folder)
    logger.open(folder, plan, continues=continues)
    if parts.description:
        print(parts.description)
    if resumed:
        print(f"Resuming from step {resumed.step}.")
    print(f"{trainer.world_size} × {trainer.strategy.root_device.type}, {trainer.precision}", flush=True)


def _signal_status(error: BaseException) -> int:
    """130, 138 or 143 if the error comes of a signal, else 0."""
    if isinstance(error, Stopped):
        return error.status if error.status > 128 else 0
    # Ctrl-C also ends a ``tee`` that reads the output.
    is_a_consequence = signals.has_raised() or isinstance(error, BrokenPipeError)
    return 128 + signals.received() if signals.received() and is_a_consequence else 0


def _raise_with_resume_hint(error: BaseException, plan: Plan, checkpoints: RunCheckpoints) -> NoReturn:
    """Add what is saved, and the command that continues from it. A bug keeps its traceback."""
    hint = _resume_hint(plan, checkpoints) if plan.command == "train" else ""
    if status := _signal_status(error):
        raise Stopped(status, f"Stopped by {signal.Signals(status - 128).name}. {hint}".strip()) from None
    words = str(error) if isinstance(error, UserError) else out_of_memory.explain(error, plan.memory_advice)
    if not words or not hint:
        raise error
    raise UserError(f"{words}\n{hint}") from error


def _resume_hint(plan: Plan, checkpoints: RunCheckpoints) -> str:
    step, command = checkpoints.saved_step, resume_command(checkpoints.folder)
    if step is None and plan.checkpoint:
        if plan.checkpoint.path.name != LAST:  # the folder's is then of another step
            return ""
        step = plan.checkpoint.step
    saved = "There is no checkpoint yet" if step is None else f"{LAST} holds step {step}"
    return f"{saved}. Continue with: {command} {shlex.join(plan.to_repeat)}".rstrip() if command else ""


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count:
            torch.set_num_threads(before)


def _continued_folder(plan: Plan, asked: Path | None) -> Path | None:
    """The resumed run's own folder, unless the user asked for another."""
    own = plan.checkpoint.own_folder if plan.command == "train" and plan.checkpoint else plan.restarts
    return own if own and (asked is None or asked.resolve() == own.resolve()) else None


def _later_step(plan: Plan, folder: Path) -> int | None:
    """The step of the folder's ``last.ckpt``, if it is beyond the resumed one. Needs the folder's lock."""
    step, resumed = read_step(folder / CHECKPOINTS / LAST), plan.checkpoint
    if step is None or (resumed and step == resumed.step):
        return None
    if resumed is None or resumed.path.name == LAST:
        raise UserError(
            f"Another process took {folder} to step {step} while this one was starting.\n"
            "Repeat the command to continue from there."
        )
    return step if step > (resumed.step or 0) else None


def assemble_parts(plan: Plan, trainer: Trainer) -> Parts:
    """The recipe's parts, with a checkpoint's weights in them."""
    if plan.command == "train":
        check_precision(plan, trainer)
    torch.manual_seed(plan.config["seed"])
    parts: Parts = resolve_name(plan.spec.build)(plan, trainer)
    if plan.command == "train":
        check_built_precision(plan, trainer, parts.task)
    if plan.config["trainer"].get("max_epochs") == "auto":  # a recipe that knows it has put in a number
        raise UserError(f"recipe={plan.spec.name} has no trainer.max_epochs=auto. Give a whole number.")
    if isinstance(parts.task, ImageTask):
        parts.task.to(memory_format=torch.channels_last)
    if checkpoint := plan.checkpoint:
        if parts.class_names != checkpoint.class_names:
            raise UserError(
                f"data.root gives {len(parts.class_names)} classes that are not the "
                f"{len(checkpoint.class_names)} of {checkpoint.path}.\n"
                "Resume on the same data, or start a new run."
            )
        checkpoint.load_into(parts.task)
        if plan.command == "train":  # mapped, they would keep the file on the disk after it is replaced
            checkpoint.weights.clear()
        parts.task.keeps_optimizer_state = plan.choices["optimizer"] == checkpoint.choices.get("optimizer")
    return parts


def _execute(plan: Plan, trainer: Trainer, parts: Parts, others: OtherRanks, rendezvous: Rendezvous) -> None:
    try:
        with others.explain_failures():
            rendezvous.after_reading()
            if plan.command == "train":
                resumed = plan.checkpoint.path if plan.checkpoint else None
                trainer.fit(parts.task, datamodule=parts.data, ckpt_path=resumed)
            else:
                trainer.validate(parts.task, datamodule=parts.data, verbose=False)
    except (MisconfigurationException, ValueError) as error:
        # Some settings can only be judged against the number of batches, which Lightning does as it starts.
        if isinstance(error, MisconfigurationException) or "val_check_interval" in str(error):
            raise UserError(f"trainer: {str(error).strip()}") from error
        raise
