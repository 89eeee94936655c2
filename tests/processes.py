"""Child processes, forked from one server that has imported torch. An import takes longer than a tiny run."""

import multiprocessing
import multiprocessing.forkserver
import os
from pathlib import Path
from unittest import mock

import torch.multiprocessing

_ENVIRONMENT = dict(os.environ)  # before any test changes it
_start_processes = torch.multiprocessing.start_processes


def fork_context():
    """The context of the server, which is started on first use. Its children have its environment."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    paths = filter(None, [str(Path(__file__).parents[1]), _ENVIRONMENT.get("PYTHONPATH")])
    environment = _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, environment, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def start_processes(function, args=(), nprocs=1, join=True, **_):
    """torch's function, on the CPU. As under "spawn", a child gets the environment and pickled arguments."""
    fork_context()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return _start_processes(_call, (environment, function, args), nprocs, join, start_method="forkserver")


def _call(index, environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    function(index, *args)
