"""Run a function on several local processes, which are killed if they take too long."""

import functools
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from ..processes import start_processes

PATIENCE = timedelta(seconds=40)


def launch(function, ranks, *args, fresh=False):
    """Call ``function(rank, ranks, *args)`` in each. Unless ``fresh``, as CUDA needs, they share imports."""
    start = torch.multiprocessing.start_processes if fresh else start_processes
    context = start(_start, (function, ranks, args), ranks, join=False)
    deadline = time.monotonic() + 4 * PATIENCE.seconds
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in context.processes:
            process.kill()


def _start(rank, function, ranks, args):
    torch.set_num_threads(1)
    if os.uname().sysname == "Linux":
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.new_group = functools.partial(dist.new_group, timeout=PATIENCE)
    function(rank, ranks, *args)
