import pytest

from .commands import train, write_faces


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("data") / "Gesichter, ü [1]")


@pytest.fixture(scope="session")
def trained(faces, tmp_path_factory):
    """A finished run. Copy it before changing it."""
    return train(faces, tmp_path_factory.mktemp("trained") / "run (é), [a]")


@pytest.fixture
def cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
