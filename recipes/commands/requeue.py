"""A requeued SLURM job repeats its script, and each command in it has to find the run that it had begun."""

import hashlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config import planning
from ..config.keys import key_of
from ..config.overrides import quote
from ..config.planning import Plan
from ..system import signals
from ..system.output_folder import CHECKPOINTS, JOB, LAST, OUTPUTS, START, atomic_write

IN_A_SWEEP = "FULGURITE_IN_A_SWEEP"  # the sweep's own process requeues, for the jobs still to come too
_VERSION = 1


@dataclass(frozen=True)
class JobCommand:
    """One command line in one SLURM job. Outside SLURM it finds nothing and writes nothing."""

    command: str
    overrides: Sequence[str]

    def earlier_folder(self, plan: Plan) -> Path | None:
        """The folder that this command had before the job was requeued."""
        if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return None
        if plan.config["output_dir"]:
            folders = [Path(plan.config["output_dir"])]
        else:
            own = plan.checkpoint.own_folder if plan.checkpoint else plan.restarts
            latest_first = sorted(Path(OUTPUTS).absolute().glob("*"), reverse=True)
            folders = [*filter(None, [own]), *latest_first]
        return next((folder for folder in folders if self._key in _commands_in(folder)), None)

    def continued(self, plan: Plan, folder: Path) -> Plan:
        """Resume what the command saved in its earlier folder, or if that is nothing, repeat it there."""
        has_saved = saved_at(folder) != _commands_in(folder)[self._key]
        has_begun = plan.checkpoint is None and (folder / START).exists()
        if plan.command != "train" or not (has_saved or has_begun):
            return replace(plan, config=plan.config | {"output_dir": str(folder)})
        # The others are repeated, for a checkpoint carries no _target_ and no +logger.KEY.
        kept = [word for word in self.overrides if key_of(word) not in ("resume", "weights", "output_dir")]
        return planning.plan("train", [*kept, f"resume={quote(str(folder))}"])

    def mark(self, folder: Path) -> None:
        """Note in the folder that it is this command's, and how its ``last.ckpt`` was found."""
        if _job_id() and self._key not in (commands := _commands_in(folder)):
            note = _identity() | {"commands": commands | {self._key: saved_at(folder)}}
            with atomic_write(folder / JOB) as file:
                file.write(json.dumps(note).encode())

    @property
    def _key(self) -> str:
        """A hash, since the line may hold what a checkpoint is careful to leave out."""
        return hashlib.sha256(json.dumps([self.command, *self.overrides]).encode()).hexdigest()


def _identity() -> dict[str, object]:
    return {"version": _VERSION, "cluster": os.environ.get("SLURM_CLUSTER_NAME"), "job": _job_id()}


def _commands_in(folder: Path) -> dict[str, int | None]:
    """This job's commands that have had the folder, each with the ``saved_at`` that it found."""
    try:
        note = json.loads((folder / JOB).read_bytes())
    except (OSError, ValueError):
        return {}
    match note:
        case {"commands": dict(commands), **identity} if identity == _identity():
            return commands
    return {}


def saved_at(folder: Path) -> int | None:
    """When the run's ``last.ckpt`` was written, in nanoseconds."""
    last = folder / CHECKPOINTS / LAST
    return last.stat().st_mtime_ns if last.exists() else None


def is_asked_for(status: int) -> bool:
    """Whether an exit status comes of SIGUSR1 in a SLURM job."""
    return bool(_job_id()) and status == 128 + signal.SIGUSR1


def requeue(*, has_saved: bool) -> None:
    """Put the job back in the queue, unless it got nowhere: it would then come round for ever."""
    if IN_A_SWEEP in os.environ:
        return
    job = _job_id()
    if not has_saved:
        signals.say(f"SLURM job {job} is not requeued, as it has saved no step. Submit it with more --time.")
        return
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
        failure = (done.stderr.strip() or f"status {done.returncode}") if done.returncode else ""
    except OSError as error:
        failure = str(error.strerror)
    signals.say(f"`scontrol requeue {job}` failed: {failure}" if failure else f"Requeued SLURM job {job}.")


def _job_id() -> str:
    """In an array, the bare id of its last task would stand for all tasks."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID", "")
