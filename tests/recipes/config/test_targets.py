import shlex
import signal
import sys
from pathlib import Path

import pytest

from fulgurite.recipes import Embedder, UserError
from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.cli import main
from fulgurite.recipes.errors import Stopped
from fulgurite.recipes.training.task import Task

from ..classify import test_recipe as classify
from ..running import TINY, checkpoint, metrics, refusal
from ..wsddn import test_recipe as wsddn
from .test_planning import plan

MODULE = """
import torch
from torch import nn
from fulgurite.recipes.backbones import SmallConvNet

class Maps(nn.Sequential):
    def __init__(self, width, padding=1):
        super().__init__(nn.Conv2d(3, width, 3, 4, padding), nn.BatchNorm2d(width))

class Net(nn.Sequential):
    def __init__(self, width: int = 5):
        super().__init__(Maps(width), nn.AdaptiveAvgPool2d(1), nn.Flatten())

class Sized(nn.Sequential):
    def __init__(self, embedding_size, image_size):
        super().__init__(nn.Flatten(), nn.Linear(3 * image_size[0] * image_size[1], embedding_size))

class Derived(SmallConvNet):
    def __init__(self, **arguments):
        super().__init__(**arguments)

class Grey(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 1)

class Descent(torch.optim.SGD):
    pass
"""
NET = ("backbone._target_=mine.Net", "+backbone.width=3")


def without_backbone(line):
    return [word for word in line if not word.startswith("backbone")]


@pytest.fixture(autouse=True)
def _module_in_the_working_folder(cwd, monkeypatch):
    (cwd / "mine.py").write_text(MODULE)
    (cwd / "broken.py").write_text("import absent_package\n")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def face(faces):
    return ["train", *without_backbone(TINY), f"data.root={faces}", "trainer.max_steps=2", "output_dir=run"]


@pytest.mark.parametrize(
    ("line", "section"),
    [
        ("recipe=face backbone._target_=mine.Net +backbone.width=3", {"embedding_size": 128, "width": 3}),
        ("recipe=classify data.root=a backbone._target_=mine.Net", {"embedding_size": 512}),
        ("recipe=wsddn data.root=a backbone._target_=mine.Maps backbone.width=3", {"width": 3}),
        ("recipe=face backbone._target_=mine.Derived", {"embedding_size": 128, "width": 32}),
        ("recipe=face backbone=small backbone._target_=mine.Net", {"embedding_size": 128, "width": 32}),
    ],
)
def test_an_options_keys_stay_only_for_its_subclass_or_if_it_is_typed(line, section):
    node = plan("train", *line.split()).config["backbone"]
    assert node.pop("_target_").startswith("mine.") and node == section


@pytest.mark.slow
def test_every_command_asks_for_the_class_again_and_works_with_it(face, faces, capsys, cwd):
    assert main([*face, *NET]) == 0
    saved = checkpoint(cwd / "run")
    assert saved["state_dict"]["head.centers"].shape == (8, 3)
    file = (cwd / "run" / "checkpoints" / "last.ckpt").read_bytes()
    assert b"_target_" not in file and b"mine.Net" not in file
    for line in (
        ["eval", "checkpoint=run", "logger=csv"],
        ["predict", "checkpoint=run", f"input={faces}"],
        ["export", "checkpoint=run", "measure=false", "output_dir=exported"],
        ["predict", "checkpoint=exported/backbone.pt", f"input={faces}"],
        [*face, "weights=run", "output_dir=tuned"],
        ["train", "resume=run", "trainer.max_steps=3"],
    ):
        assert "Give it again: backbone._target_=" in refusal(capsys, *line)
        assert main([*line, NET[0]]) == 0
    assert metrics(cwd / "run")["step"] == 3
    with pytest.raises(UserError, match="your own backbone class"):
        Embedder.load("run")
    assert Embedder.load("run", NET[0]).embedding_size == 3


def test_the_printed_resume_command_names_the_classes(face, capsys, cwd, monkeypatch):
    def stop(*_, **__):
        raise Stopped(128 + signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Task, "configure_optimizers", stop)
        assert main([*face, *NET, "optimizer._target_=mine.Descent"]) == 143
    command = shlex.split(capsys.readouterr().err.rpartition("Continue with: fulgurite ")[2])
    assert command[2:] == [NET[0], "optimizer._target_=mine.Descent"]
    assert "your own optimizer class" in refusal(capsys, *command[:3])
    assert main(command) == 0
    assert plan("eval", "checkpoint=run", NET[0]).own_classes == {"backbone": "mine.Net"}
    assert plan("train", "resume=run", NET[0], "optimizer=adamw").own_classes == {"backbone": "mine.Net"}


def test_a_checkpoint_without_the_note_takes_the_class_with_its_saved_keys(trained):
    node = plan("eval", f"checkpoint={trained}", "backbone._target_=mine.Net").config["backbone"]
    assert node == {"_target_": "mine.Net", "embedding_size": 9, "width": 4}


@pytest.mark.parametrize("name", ["Sized", "Derived"])
def test_a_class_gets_the_sizes_that_it_takes(name, face, cwd):
    assert main([*face, f"backbone._target_=mine.{name}", "backbone.embedding_size=7"]) == 0
    assert checkpoint(cwd / "run")["state_dict"]["head.centers"].shape == (8, 7)


def test_a_classifier_trains_on_it(cwd):
    line = [*without_backbone(classify.TINY), f"data.root={classify.write_photos(cwd / 'photos')}", *NET]
    assert main(["train", *line, "trainer.max_steps=1", "output_dir=run"]) == 0
    assert checkpoint(cwd / "run")["state_dict"]["head.linear.weight"].shape[1] == 3


@pytest.mark.slow
def test_a_detector_trains_on_any_module_that_gives_maps(cwd, capsys):
    line = ["train", *without_backbone(wsddn.TINY), f"data.root={wsddn.write_voc(cwd / 'voc')}"]
    assert "needs one tensor of shape [N, channels" in refusal(capsys, *line, *NET)
    maps = ["backbone._target_=mine.Maps", "+backbone.width=3"]
    assert "maps of 57×113" in refusal(capsys, *line, *maps, "+backbone.padding=2")
    assert main([*line, *maps, "+backbone.frozen=true", *wsddn.BOTH_STAGES, "output_dir=run"]) == 0
    for name in ("backbone.net.0.weight", "student.backbone.net.0.weight"):
        assert checkpoint(cwd / "run")["state_dict"][name].shape == (3, 3, 3, 3)
    assert main(["eval", "checkpoint=run", "logger=csv", maps[0]]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("nowhere.Net", "cannot be imported. ModuleNotFoundError: No module named 'nowhere'"),
        ("mine.Nett", "backbone._target_=mine.Nett cannot be imported"),
        ("broken.Net", "No module named 'absent_package'"),
        ("mine.Maps", "needs width. Add +backbone.width="),
        ("mine.Maps +backbone.width=2", "gives [2, 2, 4, 3] for images of shape [2, 3, 13, 11]"),
        ("mine.Grey", "cannot take images of shape [2, 3, 13, 11]"),
        ("mine.Net +backbone.widht=2", "Did you mean width?"),
        ("mine.Net +backbone.width=wide", "must be a whole number"),
        ("mine.Net backbone.embedding_size=8", "size 5, and backbone.embedding_size is 8"),
        ("collections.OrderedDict", "no torch.nn.Module"),
    ],
)
def test_a_mistake_is_named(mistake, words, face, capsys, cwd):
    assert words in refusal(capsys, *face, *f"backbone._target_={mistake}".split())
    assert not (cwd / "run").exists()


def test_a_dataset_class_takes_the_place_of_the_root_and_the_reverse(monkeypatch):
    def checkpoint_of(*line):
        saved = plan("train", "recipe=face", "data.pairs=pairs", *line).saved()
        found = Checkpoint(Path("last.ckpt"), "face", ["a"], saved["choices"], saved["values"], {})
        monkeypatch.setattr("fulgurite.recipes.checkpoints.checkpoint.read_checkpoint", lambda _: found)
        return found

    own = "dataset._target_=mine.Set"
    checkpoint_of("data.root=old")
    data = plan("eval", "checkpoint=run", own).config["data"]
    assert data["root"] is data["pairs"] is None

    assert "preset" not in checkpoint_of(own, "dataset.size=3").choices
    with pytest.raises(UserError, match="your own dataset class"):
        plan("eval", "checkpoint=run")
    again = plan("eval", "checkpoint=run", own).config
    assert again["dataset"] == {"_target_": "mine.Set", "size": 3} and again["data"]["pairs"]
    for command, typed in (("eval", "data.root=new"), ("predict", "input=new")):
        assert plan(command, "checkpoint=run", typed).config["dataset"] == {"_target_": None}
