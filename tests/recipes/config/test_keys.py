from pathlib import Path

import pytest

from fulgurite.recipes import Embedder, UserError
from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.config import composition
from fulgurite.recipes.config.composition import PLAIN_KEY
from fulgurite.recipes.config.keys import readers_of

from .test_planning import plan

RECIPES = ("face", "classify", "wsddn")


@pytest.fixture(autouse=True)
def _checkpoints(monkeypatch):
    """``checkpoint=RECIPE`` gives that recipe's default settings."""

    def read(path):
        saved = plan("train", f"recipe={path.name}", "data.root=old").saved()
        return Checkpoint(Path("last.ckpt"), path.name, ["cat"], saved["choices"], saved["values"], {})

    monkeypatch.setattr("fulgurite.recipes.checkpoints.checkpoint.read_checkpoint", read)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_key_has_its_readers(recipe):
    job = plan("train", f"recipe={recipe}")
    keys = [*filter(PLAIN_KEY.fullmatch, composition.flatten(job.config)), *job.choices]
    assert [key for key in keys if readers_of(key, job.spec) is None] == ["preset"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "readers"),
    [
        ("predict checkpoint=face data.gallery=a", "train and eval"),
        ("predict checkpoint=face data.pairs=a", "train, eval, export and pack"),
        ("predict checkpoint=face augment.flip=1", "train"),
        ("predict checkpoint=face logger=wandb", "train and eval"),
        ("predict checkpoint=classify data.val_root=a", "train and eval"),
        ("predict checkpoint=wsddn test.eleven_point=false", "train and eval"),
        ("eval checkpoint=face margin=arcface", "train"),
        ("eval checkpoint=classify optimizer.lr=1", "train"),
        ("eval checkpoint=wsddn +trainer.min_epochs=1", "train"),
        ("export checkpoint=face data.ijb=a", "train and eval"),
        ("export checkpoint=classify data.root=a", "train and eval"),
        ("export checkpoint=wsddn trainer.precision=16-mixed", "train, eval and predict"),
        ("pack data.root=a data.holdout=0.2", "train, eval and export"),
        ("pack data.root=a augment.size=96", "train, eval, predict and export"),
        ("propose data.root=a data.proposals=b", "train, eval and predict"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_with_its_readers(line, readers):
    key = line.split()[-1].partition("=")[0].lstrip("+")
    with pytest.raises(UserError, match=f"^{key}= belongs to {readers}, and would be ignored"):
        plan(*line.split())


@pytest.mark.parametrize("key", ["data.gallery", "propose.min_side"])
def test_a_key_cannot_be_added_where_nothing_would_check_it(key):
    with pytest.raises(UserError, match=f"{key} is not a setting"):
        plan("train", "recipe=wsddn", f"+{key}=1")


@pytest.mark.parametrize(
    "line",
    [
        "check recipe=classify loss=svm optimizer.lr=1 data.batch_size=7",
        "preview recipe=face trainer.max_epochs=3 data.batch_size=7",
        "predict checkpoint=wsddn trainer=gpu data.scales=[64] test.nms=0.5 data.batch_size=7",
        "predict checkpoint=classify augment=none data.fit=pad data.val_root=null data.batch_size=7",
        "export checkpoint=face data.bins=a trainer=gpu logger=csv data.batch_size=7",
        "eval checkpoint=face +n=7 data.batch_size=${n}",
    ],
)
def test_keys_that_are_read_are_taken(line):
    assert plan(*line.split()).config["data"]["batch_size"] == 7


def test_the_embedder_takes_predicts_keys():
    with pytest.raises(UserError, match="gallery= belongs to train and eval"):
        Embedder.load("face", "data.gallery=a")
