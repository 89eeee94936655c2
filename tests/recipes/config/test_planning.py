from pathlib import Path

import pytest

from fulgurite.recipes import UserError
from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.config import overrides, planning

from ..running import refusal

pytestmark = pytest.mark.usefixtures("cwd")

OF_THE_ROOT = {
    "images": "/old/images",
    "proposals": "/old/boxes.mat",
    "train_split": "a",
    "val_split": "b",
    "group_by": "camera",
    "limit": 7,
}


def plan(command, *arguments):
    job = overrides.parse(arguments)
    return planning.plan(command, job)


@pytest.fixture
def detector(monkeypatch):
    """Any ``checkpoint=`` gives the settings of a wsddn run."""
    typed = [f"data.{key}={value}" for key, value in OF_THE_ROOT.items()]
    saved = plan(
        "train", "recipe=wsddn", "data.root=/old", "trainer=ddp", "trainer.devices=8", *typed
    ).saved()
    checkpoint = Checkpoint(Path("last.ckpt"), "wsddn", ["cat"], saved["choices"], saved["values"], {})
    monkeypatch.setattr("fulgurite.recipes.checkpoints.checkpoint.read_checkpoint", lambda _: checkpoint)


def test_eval_forgets_what_belonged_to_the_old_root_unless_it_is_typed(detector):
    def of_the_root(*arguments):
        data = plan("eval", "checkpoint=run", *arguments).config["data"]
        return {key: data[key] for key in OF_THE_ROOT}

    assert of_the_root() == OF_THE_ROOT
    assert of_the_root("data.root=new", "data.limit=3") == dict.fromkeys(OF_THE_ROOT) | {"limit": 3}


def test_predict_has_its_own_keys_and_neither_the_runs_proposals_nor_its_devices(detector, cwd):
    config = plan("predict", "checkpoint=run", "input=a, ü [1]", "tags=2024", "threshold=0.3").config
    assert [config[key] for key in ("input", "tags", "threshold", "draw")] == [
        str(cwd / "a, ü [1]"),
        str(cwd / "2024"),
        0.3,
        None,
    ]
    assert config["data"]["proposals"] is None and config["trainer"]["devices"] == 1
    config = plan("predict", "checkpoint=run", "input=a", "data.proposals=b,c.npz").config
    assert config["data"]["proposals"] == str(cwd / "b,c.npz")


def test_a_users_own_key_may_have_the_name_of_one_of_predicts():
    config = plan("train", "recipe=face", "+tags=[a,b]", "logger.tags=${tags}").config
    assert config["logger"]["tags"] == ["a", "b"] and "input" not in config


def test_propose_implies_wsddn(cwd):
    config = plan("propose", "data.root=photos", "data.images=é,1").config
    assert (config["recipe"], config["data"]["images"]) == ("wsddn", str(cwd / "é,1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("predict input=a", "predict needs checkpoint=PATH"),
        ("predict resume=run", "For predict, write checkpoint=PATH"),
        ("predict checkpoint=run", "Add input="),
        ("predict checkpoint=run input=", "input= is empty"),
        ("predict checkpoint=run data.root=a", "Write input=PATH"),
        ("predict checkpoint=run input=a treshold=0.3", "Did you mean threshold?"),
        ("eval checkpoint=run threshold=0.3", "threshold= belongs to predict"),
        ("check", "check needs recipe="),
        ("check checkpoint=run", "only for recipe=face, and this one is wsddn"),
        ("preview checkpoint=run", "belongs to eval, predict"),
        ("export", "export needs checkpoint=PATH"),
        ("export checkpoint=run landmarks=a", "landmarks= belongs to predict and pack"),
        ("pack", "pack needs data.root=PATH"),
        ("propose", "propose needs data.root"),
        ("propose input=photos", "write data.root=PATH"),
        ("propose recipe=face data.root=a", "recipe=face has no propose command"),
        ("train recipe=face cscm=learned", "recipe=face has no cscm group"),
        ("train recipe=classify refinement=mist", "has no refinement group"),
        ("train recipe=wsddn cscm=off", "Did you mean none?"),
    ],
)
def test_a_mistake_is_named(line, words, detector, capsys, cwd):
    assert words in refusal(capsys, *line.split())
    assert not list(cwd.iterdir())


def test_torchrun_with_one_device_is_refused(monkeypatch, capsys):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "each would train alone" in refusal(capsys, "train", "recipe=face", "trainer=cpu")


def test_a_fixed_key_may_be_repeated_but_not_changed(detector):
    assert plan("eval", "checkpoint=run", "model.hidden=1024").config["model"]["hidden"] == 1024
    with pytest.raises(UserError, match=r"was trained with model\.hidden=1024, which cannot change"):
        plan("eval", "checkpoint=run", "model.hidden=8")


def test_a_change_to_one_plan_reaches_no_other():
    first = plan("train", "recipe=face", "data.root=a", "verification.ranks=[2]")
    first.config["verification"]["fars"].clear()
    first.choices.clear()
    second = plan("train", "recipe=face", "data.root=a")
    assert second.config["verification"]["fars"] and second.config["verification"]["ranks"] == [1, 5, 10]
    assert second.choices["margin"] == "cosface"


def test_starting_weights_are_read_once(monkeypatch):
    saved, reads = plan("train", "recipe=face", "data.root=old").saved(), []
    weights = Checkpoint(Path("old.ckpt"), "face", [], saved["choices"], saved["values"], {})
    monkeypatch.setattr(
        "fulgurite.recipes.checkpoints.checkpoint.read_checkpoint", lambda path: reads.append(path) or weights
    )
    assert plan("train", "recipe=face", "data.root=new", "weights=old.ckpt").source is weights
    assert len(reads) == 1
