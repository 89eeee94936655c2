"""Runs the real command line, with a fault at an exact place in it.

As a program it takes the fault from ``$FAULT``, so that the ranks which Lightning starts have it too.
A fault is ``{"at": PLACE, "n": NUMBER, "do": ACTION}``, with ``"rank"`` to strike only one of them.
"""

import itertools
import json
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch.strategies.launchers import subprocess_script
from PIL import Image

from fulgurite.recipes import UserError, cli
from fulgurite.recipes.classify import plots as classify_charts
from fulgurite.recipes.commands import runner
from fulgurite.recipes.face import plots as face_charts
from fulgurite.recipes.system import signals
from fulgurite.recipes.training import task
from fulgurite.recipes.training.callbacks import checkpointing
from fulgurite.recipes.wsddn.results import drawing, visualize

from .forked_ranks import forked_ranks

_RUN_PACKAGES = ("commands", "training", "tracking", "checkpoints", "config", "system")
RUN_CODE = tuple(str(Path(checkpointing.__file__).parents[2] / name) for name in _RUN_PACKAGES)


def send(name, target):
    """From outside the job, as a terminal or a scheduler does."""
    subprocess.run(["sh", "-c", f"kill -s {name} -- {target}"], check=True, start_new_session=True)


def end_wandb():
    """Its process is in a session of its own, which only a scheduler's signal to all processes reaches."""
    import wandb

    process = wandb.setup().assert_service()._proc._process
    process.terminate()
    process.wait()


def act(action):
    match action.split():
        case ["kill"]:
            os.killpg(0, signal.SIGKILL)
        case ["die"]:
            os.kill(os.getpid(), signal.SIGKILL)
        case ["signal", name, whom]:
            send(name, {"group": -os.getpgrp(), "self": os.getpid(), "leader": os.getpgrp()}[whom])
            while not signals.received():
                time.sleep(0.01)
        case ["end", "wandb", *signal_too]:
            end_wandb()
            if signal_too:
                act("signal TERM self")
        case ["insist"]:
            while True:
                send("INT", os.getpid())
                time.sleep(0.1)
        case ["kill", "worker"]:
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
            while True:  # until the loader notices
                time.sleep(0.01)
        case ["limit", size]:
            sys.dont_write_bytecode = True  # before 3.12.8, a cut-off .pyc stays and breaks later imports
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), resource.RLIM_INFINITY))
        case ["sleep", seconds]:
            time.sleep(float(seconds))
        case ["print", "peak"]:
            print(f"peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} KiB")
        case ["refuse"]:
            raise UserError("This rank alone met a bad file.")


def before(owner, name, call):
    original = getattr(owner, name)

    def wrapper(*arguments, **options):
        call(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def plant(at, n=1, do="kill", rank=None):
    if rank is not None and rank != int(os.environ.get("LOCAL_RANK", 0)):
        return
    count = itertools.count(1)

    def reach(*_):
        if next(count) == n:
            act(do)

    def reach_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(RUN_CODE):
            reach()

    def write_half(content, file, save=torch.save):
        save(content, file)
        if next(count) == n:
            file.truncate(file.tell() // 2)
            act(do)

    match at:
        case "reading":
            before(runner, "assemble_parts", reach)
        case "start":
            before(task.Task, "on_fit_start", reach)
        case "end":
            before(task.Task, "on_fit_end", reach)
        case "batch":
            before(task.Task, "on_train_batch_start", reach)
        case "validation":  # its batches, counted over the run
            before(
                task.Task, "on_validation_batch_start", lambda it, *_: it.trainer.sanity_checking or reach()
            )
        case "save":
            torch.save = write_half
        case "copy":
            before(checkpointing, "atomic_copy", reach)
        case "call":  # of any function of the runner, once the run has its folder
            before(task.Task, "on_fit_start", lambda *_: sys.setprofile(reach_call))
            before(task.Task, "on_fit_end", lambda *_: print(f"calls: {next(count)}"))


def skip_charts(replace=setattr):
    """They take most of a tiny run's time."""
    sheets = [(module, "captioned_sheet") for module in (classify_charts, visualize, drawing)]
    for module, name in [(face_charts, "chart"), (classify_charts, "chart"), *sheets]:
        replace(module, name, lambda *_, **__: Image.new("RGB", (1, 1)))


def run(line, fault):
    skip_charts()
    if fault:
        plant(**fault)
    status = cli.main(line)
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # its exit hook, which a forked job would skip
    sys.exit(status)


def run_forked(line, fault, environment, output):
    """As a job of its own that prints into the pipe ``output``."""
    os.setsid()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    sys.stdout, sys.stderr = (os.fdopen(stream, "w", 1, encoding="utf-8", closefd=False) for stream in (1, 2))
    os.environ.pop("WANDB_SERVICE", None)  # an earlier test's wandb process, which the job would share
    os.environ.update(environment, FAULT=json.dumps(fault), OMP_NUM_THREADS="1")
    subprocess_script._basic_subprocess_cmd = lambda: [sys.executable, "-m", __spec__.name, *line]
    multiprocessing.set_start_method(None, force=True)  # the loaders' usual one
    torch.set_num_threads(1)
    devices = re.findall(r"trainer.devices=(\d+)", " ".join(line))
    with forked_ranks(int(devices[-1]) - 1 if devices else 0, lambda: run(line, fault)):
        run(line, fault)


if __name__ == "__main__":
    run(sys.argv[1:], json.loads(os.environ["FAULT"]))
