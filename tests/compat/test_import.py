import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_importing_changes_nothing_global_and_loads_neither_recipes_nor_hydra_nor_wandb():
    command = [sys.executable, "-m", "tests.compat.import_all"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    on_import, with_an_optimizer, modules = done.stdout.splitlines()
    assert on_import == ""
    assert "_foreach_supported_types" in with_an_optimizer  # so such a change would be seen
    assert "fulgurite.functional" in modules.split()
    assert not set(modules.split()) & {"fulgurite.recipes", "hydra", "wandb"}
