"""Import every public name, and print what that changed in other libraries and in the process's settings."""

import logging
import os
import random
import signal
import sys
import warnings
from importlib import import_module

import numpy as np
import torch
from lightning_utilities.core import rank_zero

# What these do when they are imported is their own affair.
LIBRARIES = "torch._dynamo", "triton", "torchmetrics", "torchvision", "lightning", "cv2"


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith("fulgurite")


def fingerprint(value):
    """What a patch or a registration would change. Caches, and the ops under ``fulgurite::``, may grow."""
    kind = type(value)
    if issubclass(kind, type):
        return id(value), {name: id(member) for name, member in vars(value).items() if callable(member)}
    if issubclass(kind, list | set | dict):
        return [id(x) for x in (value.values() if issubclass(kind, dict) else value) if is_ours(x)] or None
    return id(value) if callable(value) else None


def snapshot(modules):
    return {
        f"{module}.{name}": fingerprint(value)
        for module in modules
        for name, value in vars(sys.modules[module]).copy().items()
    } | {
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), rank_zero.log),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "imports": (list(sys.path), list(sys.meta_path)),
        "generators": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "threads": torch.get_num_threads(),
        "precision": (torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "dynamo": torch._dynamo.config.get_hash(),
        "cuda": torch.cuda.is_initialized(),
    }


def changes():
    for library in LIBRARIES:
        import_module(library)
    modules = [name for name in sys.modules if name.startswith(("torch", "triton", "lightning", "PIL"))]
    before = snapshot(modules)
    fulgurite = import_module("fulgurite")
    for public in fulgurite.__all__:
        getattr(fulgurite, public)
    yield [name for name, value in snapshot(modules).items() if before.get(name, value) != value]
    fulgurite.CenterSGD(fulgurite.MarginSoftmaxLoss(2, 2), lr=1)
    yield [name for name, value in snapshot(modules).items() if before.get(name, value) != value]


if __name__ == "__main__":
    for names in changes():
        print(*names)
    print(*sys.modules)
