import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from fulgurite import kernels

SHARED_KIB = {
    80: 99,  # the consumer cards since Ampere, which have less than an A100
    90: 113,  # half of a Hopper multiprocessor, on which two programs are to run at once
}
STEM = {f"fulgurite.kernels.resnet.stem.{name}" for name in ("_forward", "_backward")}
CONVOLUTIONS = "conv._conv", "conv_weight_grad._weight_grad"


def full_name(module, name):
    """A module may launch a kernel that another defines."""
    return f"{getattr(import_module(module), name).fn.__module__}.{name}"


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", str(capability)]
    root = Path(__file__).parents[2]
    run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    shared = json.loads(run.stdout)
    folder = Path(kernels.__file__).parent
    launched = {
        full_name(".".join(["fulgurite.kernels", *path.relative_to(folder).with_suffix("").parts]), name)
        for path in folder.rglob("*.py")
        for name in re.findall(r" launch\(\s*(_\w+),", path.read_text(), re.MULTILINE)
    }
    if capability < 90:
        launched = {name for name in launched if not re.search(r"\.(fp8|conv_weights)\.", name)}
    else:  # a convolution may have a multiprocessor to itself
        assert max(shared.pop(f"fulgurite.kernels.resnet.{name}") for name in CONVOLUTIONS) <= 200 * 1024
    assert set(shared) == launched | STEM
    assert max(shared.values()) <= SHARED_KIB[capability] * 1024
