"""Find out whether Triton can build kernels on this machine, before one is launched."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None


def why_triton_cannot_build(gpu: torch.device, min_capability: int) -> str | None:
    """Give the reason as a clause, or None if it can. This starts the C compiler, so keep the answer."""
    properties = torch.cuda.get_device_properties(gpu)
    if properties.major < min_capability:
        capability = f"{properties.major}.{properties.minor}"
        return f"the {properties.name} has compute capability {capability}, below {min_capability}.0"
    if not HAS_TRITON:
        return "Triton is not installed"
    return _why_no_launchers() if sys.platform == "linux" else None  # its Windows port brings a compiler


def _why_no_launchers() -> str | None:
    """Triton launches kernels from Python extensions, which it builds on first use with this compiler."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "Triton finds no C compiler (install gcc, or name one in CC)"
    if shutil.which(compiler) is None:
        return f"CC is {compiler!r}, which is no program (unset it, or name a C compiler)"
    command = [compiler, "-E", "-x", "c", f"-I{sysconfig.get_path('include', 'posix_prefix')}", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=False).returncode:
        return f"{compiler} cannot compile with Python.h, which Triton needs (install python3-dev)"
    return None
