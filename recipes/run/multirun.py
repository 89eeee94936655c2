"""Run a sweep's jobs one after another."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import shortages, signals
from .folder import new_folder, refuse_if_taken
from .overrides import key_of, quote
from .settings import Plan


def run_jobs(jobs: Sequence[Sequence[str]], plans: Sequence[Plan]) -> int:
    """Give job ``n`` the folder ``output_dir/n`` and a process of its own; return 1 if any failed.

    A process for each job leaves nothing behind for the next: no process group, wandb run or GPU memory.
    It also lets Lightning start a job's other ranks by repeating that job's command line.
    A signal is passed on to the job in hand, and no further one starts.
    """
    command = plans[0].command
    default = None if plans[0].config["output_dir"] else new_folder(f"{plans[0].config['recipe']}-multirun")
    folders = [Path(default or plan.config["output_dir"], str(number)) for number, plan in enumerate(plans)]
    for folder in folders:
        refuse_if_taken(folder)

    environment = os.environ | {"PYTHONSAFEPATH": "1"}  # so that no local folder shadows a package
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
            print(f"error: {shortages.killed('The job', command, plans[number].config)}", file=sys.stderr)
        outcome = "stopped" if signals.received() else "failed"
        report.append(f"  {swept}: {outcome if status else folder}")
        failed |= status != 0
        if signals.received():
            break
    print("\nJobs", *report, sep="\n")
    return 128 + signals.received() if signals.received() else int(failed)
