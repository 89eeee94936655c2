import pytest

from . import stand_in


@pytest.fixture
def detector(monkeypatch, tmp_path):
    return stand_in.install(monkeypatch, tmp_path / "cache")
