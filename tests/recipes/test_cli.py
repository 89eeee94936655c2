import gc
import math
import shlex
import sys
from importlib import metadata

import pytest
from omegaconf import OmegaConf

from fulgurite.recipes.cli import main
from fulgurite.recipes.commands.help import epilog, summaries

from .running import TINY, refusal

pytestmark = pytest.mark.usefixtures("cwd")


def shown(capsys, *arguments):
    assert main(["train", *arguments, "--cfg", "job"]) == 0
    return OmegaConf.create(capsys.readouterr().out)


@pytest.mark.parametrize("command", [[], *([name] for name in summaries())])
def test_help_has_examples_keys_and_groups(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command, "--help"])
    assert stop.value.code == 0
    text = capsys.readouterr().out
    data = "input=" if command in (["enroll"], ["identify"]) else "data.root"
    assert all(word in text for word in ("examples:", data, "margin=adaface|arcface|", "iresnet200"))


@pytest.mark.parametrize("command", summaries())
def test_the_helps_examples_can_be_pasted_into_a_shell(command):
    examples = [line for line in epilog(command).splitlines() if line.startswith("  fulgurite ")]
    assert examples
    for line in examples:
        _, name, *words = shlex.split(line, comments=True)
        assert name == command and all("=" in word or word == "-m" for word in words), line


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"fulgurite {metadata.version('fulgurite')}\n"


def test_a_flag_without_a_command_is_named(capsys):
    assert main(["--gpu"]) == 2
    assert "--gpu is not a command" in capsys.readouterr().err


def test_the_demo_is_small_and_a_users_faces_get_the_real_model(capsys, cwd):
    demo, real = shown(capsys, "recipe=face"), shown(capsys, "recipe=face", "data.root=faces")
    assert demo.data.image_size == [32, 32] and demo.backbone._target_.endswith("SmallConvNet")
    assert real.data.image_size == [112, 112] and real.backbone.depth == 18
    assert real.data.root == str(cwd / "faces")
    assert real.logger.offline is True
    assert not list(cwd.iterdir())


def test_a_group_on_the_command_line_replaces_the_presets_whole(capsys):
    config = shown(capsys, "preset=lfw", "margin=arcface", "optimizer=adamw", "trainer=ddp")
    assert (config.margin.m2, config.margin.m3, config.optimizer.lr) == (0.5, 0.0, 1e-3)
    assert (config.trainer.max_epochs, config.trainer.strategy, config.data.batch_size) == (80, "ddp", 256)


def test_a_users_own_group_and_an_interpolated_key_can_be_added(capsys, cwd):
    (cwd / "experiment").mkdir()
    (cwd / "experiment" / "mine.yaml").write_text("# @package _global_\nseed: 7\n")
    own = [f"hydra.searchpath=['file://{cwd}']", "+experiment=mine", "+rate=0.5", "optimizer.lr=${rate}"]
    config = shown(capsys, "recipe=face", *own)
    assert (config.seed, config.optimizer.lr) == (7, 0.5)


@pytest.mark.parametrize("name", ["a b", "顔", "a,b", "[1] (2) {3}", "2024", "true", "it's", "a=b", "a\\b\\"])
def test_paths_are_taken_as_typed(name, capsys, cwd):
    assert shown(capsys, "recipe=face", f"data.root={name}").data.root == str(cwd / name)


def test_quoted_paths_and_text_beyond_ascii(capsys, cwd):
    config = shown(capsys, "recipe=face", "data.root='a,b'", "logger.name=Größe")
    assert (config.data.root, config.logger.name) == (str(cwd / "a,b"), "Größe")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("data.batchsize=4", "Did you mean data.batch_size?"),
        ("max_epochs=4", "Did you mean trainer.max_epochs?"),
        ("epochs=4", "Did you mean trainer.max_epochs?"),
        ("margn=arcface", "Did you mean margin?"),
        ("loss=svm", "recipe=face has no loss group"),
        ("augment.size=[0,3]", "augment.size"),
        ("margin=ArcFace", "Did you mean arcface?"),
        ("preset=lwf", "Choose from"),
        ("recipe=faces", "Did you mean face?"),
        ("+trainer.max_epoch=1", "Did you mean max_epochs?"),
        ("+trainer.logger=false", "set by the recipe"),
        ("+margin.m4=1", "margin.m4 is not a setting"),
        ("+max_epochs=4", "Did you mean trainer.max_epochs?"),
        ("+model.depth=4", "nothing would read"),
        ("backbone.name=resnet18", "backbone=timm"),
        ("margin=arcface,cosface", "Add -m"),
        ("margin=[arcface,cosface]", "-m margin=arcface,cosface"),
        ("data.root=~no-such-user/faces", "~no-such-user/faces does not exist"),
        ("data.image_size=[3,", "Cannot read"),
        ("faces", "KEY=VALUE"),
        ("--gpu", "KEY=VALUE"),
        ("hydra.run.dir=x", "output_dir=PATH"),
        ("checkpoint=x", "resume=PATH"),
        ("resume=nowhere", "no checkpoint at"),
        ("data.root=nowhere", "nowhere"),
        ("data.root=", "data.root= is empty"),
        ("data=3", "data"),
        ("data.batch_size=many", "data.batch_size=many must be a whole number"),
        ("data.batch_size=0", "data.batch_size"),
        ("data.batch_size=1", "data.batch_size"),
        ("data.image_size=[1,2,3]", "data.image_size"),
        ("cpu_threads=0", "cpu_threads=0"),
        ("seed=-1", "seed=-1"),
        ("seed=${nothing}", "nothing"),
        ("optimizer.lr=-1", "learning rate"),
        ("optimizer.lr=nan", "optimizer.lr=nan must be a number"),
        ("optimizer=null", "optimizer"),
        ("~margin", "margin"),
        ("schedule.warmup_epochs=-1", "warmup_epochs"),
        ("schedule.decay=steps", "one of linear, cosine, constant"),
        ("margin.scale=0", "margin: scale"),
        ("margin.slope=flat", "margin: slope"),
        ("augment.max_zoom=0.5", "augment: max_zoom"),
        ("augment.mean=[0.5,0.5]", "augment.mean"),
        ("backbone.embedding_size=-3", "embedding_size"),
        ("backbone.width=0", "width"),
        ("verification.fars=[2]", "verification: fars"),
        ("trainer.max_epochs=ten", "trainer.max_epochs=ten must be a whole number or null"),
        ("trainer.max_epochs=0", "trainer.max_epochs=0"),
        ("trainer.max_epochs=-1", "needs an end"),
        ("trainer.precision=8", "bf16-mixed"),
        ("trainer.accelerator=quantum", "quantum"),
        ("trainer.devices=0", "devices"),
        ("trainer.log_every_n_steps=0", "at least 1"),
        ("trainer.val_check_interval=99", "val_check_interval"),
        ("trainer.limit_train_batches=0.001", "limit_train_batches"),
        ("output_dir=/dev/null/run", "Choose another output_dir"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_in_the_way(mistake, words, faces, capsys, cwd):
    assert words in refusal(capsys, "train", *TINY, f"data.root={faces}", "output_dir=run", mistake)
    assert not list(cwd.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train"], "recipe=classify|face"),
        (["train", "data.root=faces"], "recipe=classify|face"),
        (["preview"], "preview needs recipe="),
        (["preview", "checkpoint=run"], "recipe=NAME"),
        (["eval"], "checkpoint=PATH"),
    ],
)
def test_what_is_missing_is_named(arguments, words, capsys):
    assert words in refusal(capsys, *arguments)


def test_a_missing_extra_names_its_install_command(faces, capsys, monkeypatch, cwd):
    line = [
        "train",
        "recipe=face",
        f"data.root={faces}",
        "data.image_size=16",
        "output_dir=run",
        "logger=csv",
    ]
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install '.[tensorboard]'" in refusal(capsys, *line, "logger=tensorboard", "backbone=small")
    assert not list(cwd.iterdir())


def test_a_diverging_run_stops_with_the_cure(faces, capsys):
    overrides = ["optimizer.lr=1e30", "trainer.gradient_clip_val=null", "trainer.log_every_n_steps=1"]
    message = refusal(capsys, "train", *TINY, f"data.root={faces}", *overrides)
    assert f"The loss is {math.nan}" in message and "optimizer.lr" in message


@pytest.mark.parametrize("imports_lightning", [False, True])
def test_no_garbage_is_collected_while_planning_imports_lightning(imports_lightning, monkeypatch):
    seen = []

    def plan(*_):
        seen.append(gc.isenabled())
        if imports_lightning:
            monkeypatch.setitem(sys.modules, "lightning", object())
        raise KeyboardInterrupt

    monkeypatch.delitem(sys.modules, "lightning", raising=False)
    monkeypatch.setattr("fulgurite.recipes.config.planning.plan", plan)
    monkeypatch.setattr(gc, "freeze", lambda: seen.append("frozen"))
    assert main(["eval", "checkpoint=run"]) == 130
    assert seen == [False, *["frozen"] * imports_lightning] and gc.isenabled()
