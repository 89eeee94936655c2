"""Start the command line as a job of its own, and compare what it leaves with an unbroken run."""

import csv
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from fulgurite.recipes.cli import main

from ...processes import fork_context
from ..running import checkpoint, metrics
from . import saboteur

RECIPES = ("face", "classify", "wsddn")
_PATIENCE = 900  # seconds
_STARTING = threading.Lock()  # ranks are started from threads


class Ended(NamedTuple):
    status: int
    output: str


@contextmanager
def ending_group(process):
    """Whatever becomes of the test, nothing of its job stays. A job that hangs is ended, and so fails it."""

    def end():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    watchdog = threading.Timer(_PATIENCE, end)
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()
        end()


def job(line, environment=None, **fault):
    """Returns once all of the job's processes have closed their output, so none is left behind."""
    with _STARTING:
        context = fork_context()
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=saboteur.run_forked, args=(line, fault, environment or {}, writer))
    process.start()
    writer.close()
    with ending_group(process), reader, open(reader.fileno(), encoding="utf-8", closefd=False) as stream:
        output = stream.read()
        process.join()
    assert "Traceback" not in output, output
    return Ended(process.exitcode, output)


def side_by_side(line, environments, faults=()):
    """A job for each environment, as ranks that meet over loopback. ``faults`` maps a rank to its own."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    if sys.platform == "linux":
        meeting |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor(len(environments)) as pool:
        ranks = [
            pool.submit(job, line, meeting | own, **dict(faults).get(rank, {}))
            for rank, own in enumerate(environments)
        ]
    return [rank.result() for rank in ranks]


@contextmanager
def started(command):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:  # noqa: SIM117
        with ending_group(process):
            yield process


def printed_command(output):
    """The arguments of the command that a stopped run offers, as a shell would split them."""
    return shlex.split(output.rpartition("Continue with: fulgurite ")[2].splitlines()[0])


def resume(folder, *overrides):
    assert main(["train", f"resume={folder}", *overrides]) == 0


def rows(folder, name="metrics.csv"):
    with (folder / name).open() as file:
        return [
            {column: cell for column, cell in row.items() if cell and "per_second" not in column}
            for row in csv.DictReader(file)
        ]


def assert_same_run(resumed, unbroken):
    for name in ("last", "best"):
        ours, theirs = checkpoint(resumed, name), checkpoint(unbroken, name)
        assert ours["global_step"] == theirs["global_step"]
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    speed = {"train/images_per_second": 0}
    assert metrics(resumed) | speed == metrics(unbroken) | speed
    assert rows(resumed) == rows(unbroken)
    assert not [*resumed.rglob(".*.partial"), *resumed.glob("start.json")]
