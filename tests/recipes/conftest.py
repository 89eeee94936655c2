import pytest
from PIL import Image

from .running import train, write_faces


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


@pytest.fixture(autouse=True)
def _without_charts(monkeypatch):
    """They take most of a tiny run's time. The ``trained`` run is made first, and has real ones."""
    monkeypatch.setattr("fulgurite.recipes.face.plots.chart", lambda _: Image.new("RGB", (1, 1)))
    monkeypatch.setattr(
        "fulgurite.recipes.face.mistakes.captioned_sheet", lambda *_, **__: Image.new("RGB", (1, 1))
    )
