import pytest
from PIL import Image

from fulgurite.recipes.classify import plots


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    for name in ("chart", "captioned_sheet"):
        monkeypatch.setattr(plots, name, lambda *_, **__: Image.new("RGB", (1, 1)))
