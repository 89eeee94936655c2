"""Run a sweep's jobs one after another."""

import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..config.keys import key_of
from ..config.overrides import quote
from ..config.planning import Plan
from ..errors import UserError
from ..system import out_of_memory, signals
from ..system.output_folder import new_folder, refuse_if_taken, writable
from . import requeue


def run_jobs(jobs: Sequence[Sequence[str]], plans: Sequence[Plan]) -> int:
    """Give job ``n`` the folder ``output_dir/n`` and a process of its own; return 1 if any failed.

    A process for each job leaves nothing behind for the next: no process group, wandb run or GPU memory.
    It also lets Lightning start a job's other ranks by repeating that job's command line.
    A signal is passed on to the job in hand, and no further one starts.
    """
    command = plans[0].command
    _refuse_one_wandb_id(plans)
    folders = _folders(jobs, plans)
    saved_before = [requeue.saved_at(folder) for folder in folders]
    # PYTHONSAFEPATH: so that no local folder shadows a package
    environment = os.environ | {"PYTHONSAFEPATH": "1", requeue.IN_A_SWEEP: "1"}
    if len(jobs) > 1:
        environment.pop("WANDB_RUN_ID", None)  # it would make one wandb run of them all
    report, failed = [], False
    for number, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
        swept = " ".join(override for override in job if not all(override in other for other in jobs))
        print(f"\nJob {number + 1} of {len(jobs)}: {swept}", flush=True)
        overrides = [override for override in job if key_of(override) != "output_dir"]
        line = [sys.executable, "-m", "fulgurite.recipes.cli", command, *overrides]
        with subprocess.Popen([*line, f"output_dir={quote(str(folder))}"], env=environment) as process:
            signals.defer(process.send_signal, until_repeated=False)
            status = process.wait()
        if status == -9:  # SIGKILL left it no last words
            print(f"error: {out_of_memory.killed('The job', plans[number].memory_advice)}", file=sys.stderr)
        outcome = "stopped" if signals.received() else "failed"
        report.append(f"  {swept}: {outcome if status else folder}")
        failed |= status != 0
        if signals.received():
            break
    print("\nJobs", *report, sep="\n")
    if not signals.received():
        return int(failed)
    if command == "train" and requeue.is_asked_for(128 + signals.received()):
        if not _is_first_task():  # a failure could make srun kill the task that is to requeue
            return 0
        requeue.requeue(has_saved=saved_before != [requeue.saved_at(folder) for folder in folders])
    return 128 + signals.received()


def _folders(jobs: Sequence[Sequence[str]], plans: Sequence[Plan]) -> list[Path]:
    """Each job's. A requeued sweep gets those that it had, and its jobs then find their own runs in them."""
    sweep = requeue.JobCommand(f"{plans[0].command} --multirun", list(itertools.chain(*jobs)))
    asked, earlier = plans[0].config["output_dir"], sweep.earlier_folder(plans[0])
    root = Path(earlier or asked or new_folder(f"{plans[0].config['recipe']}-multirun"))
    folders = [Path(plan.config["output_dir"] or root, str(number)) for number, plan in enumerate(plans)]
    if not earlier:
        for folder in folders:
            refuse_if_taken(folder)
    if _is_first_task():
        with writable(root):
            sweep.mark(root)
    return folders


def _is_first_task() -> bool:
    """srun and torchrun start the sweep once for each rank."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def _refuse_one_wandb_id(plans: Sequence[Plan]) -> None:
    nodes = [plan.config["logger"] for plan in plans if plan.choices.get("logger") == "wandb"]
    ids = [named for node in nodes if (named := node.get("version") or node.get("id"))]
    if len(set(ids)) < len(ids):
        raise UserError(
            "logger.id would make one wandb run of several jobs. To keep them together, set logger.group."
        )
