import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet_folder(tmp_path, monkeypatch):
    """Keep Lightning's files out of the repository, and its advice out of the report."""
    monkeypatch.chdir(tmp_path)
    warnings.filterwarnings("ignore", module="lightning|pytorch_lightning")
