"""CUDA graphs imitated on the CPU: a graph records the ops that run, and repeats them on the same tensors."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if old is not None and new is not None:
                        old.data.copy_(new)

    def pool(self):
        return None


@contextmanager
def capturing(graph, pool, **options):
    with torch.random.fork_rng([]), graph:
        yield


def install(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    fakes = {
        "CUDAGraph": Graph,
        "graph": capturing,
        "Stream": lambda _: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "is_current_stream_capturing": lambda: False,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda _: None,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr("fulgurite.callbacks.graph_replay._memory_share", lambda _: 0)
    monkeypatch.setattr("gc.collect", lambda: None)
