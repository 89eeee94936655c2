import functools

import pytest

from fulgurite.recipes.cli import main

from .. import running
from ..classify import test_recipe as classify
from ..wsddn import test_recipe as wsddn
from .saboteur import skip_charts


@pytest.fixture(scope="session")
def line(faces, tmp_path_factory):
    """Gives a recipe's command for two epochs, of 5 steps (face) or 3, with several validation batches.

    The detector's second epoch is its student's.
    """
    data = tmp_path_factory.mktemp("sets")
    recipes = {
        "face": [*running.TINY, f"data.root={faces}"],
        "classify": [
            *classify.TINY,
            f"data.root={classify.write_photos(data / 'photos')}",
            "data.holdout=0.4",
        ],
        "wsddn": [*wsddn.TINY, *wsddn.BOTH_STAGES, f"data.root={wsddn.write_voc(data / 'voc')}"],
    }
    recipes["classify"].append("data.batch_size=7")

    def line(recipe, folder, *overrides):
        common = ["cpu_threads=1", "trainer.log_every_n_steps=1", f"output_dir={folder}"]
        return ["train", *recipes[recipe], *common, *overrides]

    return line


@pytest.fixture(scope="session")
def unbroken(line, tmp_path_factory):
    """Gives the folder of a finished run. Copy it before changing it."""

    @functools.cache
    def unbroken(recipe, *overrides):
        folder = tmp_path_factory.mktemp(recipe) / "run"
        assert main(line(recipe, folder, *overrides)) == 0
        return folder

    return unbroken


@pytest.fixture
def folder(cwd):
    return cwd / "it's a run [1]"


@pytest.fixture(autouse=True)
def _without_any_charts(monkeypatch):
    skip_charts(monkeypatch.setattr)
