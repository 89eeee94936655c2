import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fulgurite import kernels

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the consumer cards since Ampere


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", str(capability)]
    root = Path(__file__).parents[2]
    run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    shared = json.loads(run.stdout)
    launched = {
        f"fulgurite.kernels.{path.stem}.{name}"
        for path in Path(kernels.__file__).parent.glob("*.py")
        for name in re.findall(r" launch\(\s*(_\w+),", path.read_text(), re.MULTILINE)
    }
    assert set(shared) == launched
    assert max(shared.values()) <= SMALLEST_SHARED_MEMORY
