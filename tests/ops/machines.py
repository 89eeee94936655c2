"""Stand-ins for the GPUs and toolchains that users have."""

import sysconfig
from types import SimpleNamespace

import torch

from fulgurite.ops import toolchain

# Each with the words that say why the kernels do not run on it.
MACHINES = {
    "Hopper": None,
    "Turing": "compute capability 7.5",
    "Pascal": "compute capability 6.1",
    "ROCm": "ROCm",
    "no Triton": "Triton is not installed",
    "no compiler": "no C compiler",
    "wrong CC": "which is no program",
    "no headers": "Python.h",
}


def pretend(machine, monkeypatch, empty_folder):
    """Only the GPU's description is made up: the compiler is this machine's, or really out of reach."""
    major, minor = {"Turing": (7, 5), "Pascal": (6, 1)}.get(machine, (9, 0))
    gpu = SimpleNamespace(name="GPU", major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", "7.0" if machine == "ROCm" else None)
    monkeypatch.setattr(toolchain, "HAS_TRITON", machine != "no Triton")
    monkeypatch.delenv("FULGURITE_BACKEND", raising=False)
    if machine == "no compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(empty_folder))
    elif machine == "wrong CC":
        monkeypatch.setenv("CC", str(empty_folder / "gcc"))
    elif machine == "no headers":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(empty_folder))
