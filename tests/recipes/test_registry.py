"""A recipe in a package of its own: examples/regression, installed by pip and found by its entry point."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

from fulgurite.recipes import Command, UserError, registry, setting
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import overrides, planning

from .running import checkpoint, history, metrics, refusal

EXAMPLE = Path(__file__).parents[2] / "examples" / "regression"
LINE = ("recipe=regression", "data.root=table.csv", "trainer=cpu", "logger=csv", "schedule=constant")


def forget_what_is_installed():
    for name, module in list(sys.modules.items()):
        if name.startswith("fulgurite.recipes"):
            for value in vars(module).values():
                getattr(value, "cache_clear", lambda: None)()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    project = shutil.copytree(EXAMPLE, folder / "project")
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", project]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    forget_what_is_installed()
    yield
    monkeypatch.undo()
    forget_what_is_installed()


@pytest.fixture
def table(site, cwd, monkeypatch):
    monkeypatch.syspath_prepend(site)
    inputs = np.random.default_rng(0).normal(size=(400, 3))
    rows = np.c_[inputs, inputs @ [2, -1, 0] + 1]
    np.savetxt("table.csv", rows, delimiter=",", header="a,b,c,y")
    return rows


def test_it_trains_resumes_evaluates_and_predicts(table, cwd):
    line = ["train", *LINE, "trainer.max_epochs=8"]
    assert main([*line, "output_dir=whole"]) == 0
    assert main([*line, "output_dir=parts", "trainer.max_steps=13"]) == 0  # in the second epoch
    assert main(["train", "resume=parts", "trainer.max_steps=-1"]) == 0
    whole, parts = cwd / "whole", cwd / "parts"
    torch.testing.assert_close(
        checkpoint(parts)["state_dict"], checkpoint(whole)["state_dict"], rtol=0, atol=0
    )
    assert metrics(whole)["val/mae"] < 0.2 < 1 < metrics(whole)["untrained/mae"]
    errors = history(whole, "val/mae")
    assert checkpoint(whole, "best")["global_step"] == min(errors, key=errors.get)

    assert main(["eval", "checkpoint=whole", "logger=csv", "trainer=cpu", "output_dir=measured"]) == 0
    assert metrics(cwd / "measured")["val/mae"] == pytest.approx(metrics(whole)["val/mae"])

    np.savetxt("new.csv", table[::5, :3], delimiter=",", header="a,b,c")
    assert main(["predict", "checkpoint=whole", "input=new.csv", "output_dir=predicted"]) == 0
    predictions = np.loadtxt("predicted/predictions.csv", skiprows=1)
    assert np.abs(predictions - table[::5, 3]).mean() == pytest.approx(metrics(whole)["val/mae"], abs=1e-4)


def test_its_settings_are_checked_and_its_help_is_shown(table, capsys):
    assert "hidden=wide must be a whole number" in refusal(capsys, "train", *LINE, "hidden=wide")
    assert "loss.beta=a must be a number" in refusal(capsys, "train", *LINE, "loss.beta=a")
    assert main(["train", *LINE, "trainer.max_steps=1", "output_dir=run"]) == 0
    assert "hidden=32, which cannot change" in refusal(capsys, "train", "resume=run", "hidden=8")
    assert "recipe=regression has no export command" in refusal(capsys, "export", "checkpoint=run")
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "fulgurite train recipe=regression" in capsys.readouterr().out


def test_its_checkpoint_names_it_where_it_is_not_installed(table, site, capsys):
    assert main(["train", *LINE, "trainer.max_steps=1", "output_dir=run"]) == 0
    sys.path.remove(str(site))
    forget_what_is_installed()
    assert "The recipe regression is not installed" in refusal(capsys, "eval", "checkpoint=run")


@dataclass
class SampleSettings:
    count: int = setting()
    seeds: list[int] = field(default_factory=list)


@pytest.fixture
def extended(table, monkeypatch):
    """The example with a new command, and with keys whose names the built-in recipes use otherwise."""
    spec = registry.recipe("regression")

    @dataclass
    class Settings(spec.settings):
        weights: tuple[float, ...] = setting()  # face's is a path
        threshold: float = setting(read_by=("train", "predict"))  # wsddn's belongs to predict

    yaml = Path(sys.modules["regression.configs"].__file__).parent / "recipe" / "regression.yaml"
    text = yaml.read_text()
    yaml.write_text(text + "weights: [1, 1]\nthreshold: 0.5\n")
    sample = Command("builtins:print", SampleSettings, summary="Draw 100% new rows.")
    registry.recipes()["regression"] = replace(
        spec, settings=Settings, commands={**spec.commands, "sample": sample}
    )
    yield lambda command, *line: planning.plan(command, overrides.parse(line)).config
    yaml.write_text(text)


def test_its_keys_may_share_their_names_with_other_recipes(extended, cwd):
    assert (
        main(["train", *LINE, "trainer.max_steps=1", "output_dir=run", "weights=[1,2]", "threshold=0.1"]) == 0
    )
    resumed = extended("train", "resume=run", "weights=[3,4]")
    assert (resumed["weights"], resumed["threshold"]) == ([3, 4], 0.1)
    assert extended("predict", "checkpoint=run", "threshold=0.2")["threshold"] == 0.2
    assert extended("check", "recipe=face", "weights=a,b.pt")["weights"] == str(cwd / "a,b.pt")


def test_a_new_command_asks_for_its_keys_and_is_in_the_help(extended, capsys):
    assert extended("sample", "count=2")["seeds"] == []
    assert "This command needs count" in refusal(capsys, "sample", "data.num_workers=0")
    assert main([]) == 0 and "Draw 100% new rows." in capsys.readouterr().out


def test_a_broken_package_is_named_and_a_second_of_one_name_refused(monkeypatch, caplog):
    entries = [
        EntryPoint("broken", "no_such_module:SPEC", "fulgurite.recipes"),
        EntryPoint("face", "fulgurite.recipes.face.spec:SPEC", "fulgurite.recipes"),
    ]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    assert list(registry.recipes()) == ["face"] and "no_such_module" in caplog.text

    face = registry.recipe("face")
    monkeypatch.setattr(sys.modules[__name__], "TWIN", replace(face, configs="not_packaged"), raising=False)
    entries.append(EntryPoint("twin", f"{__name__}:TWIN", "fulgurite.recipes"))
    forget_what_is_installed()
    assert list(registry.recipes()) == ["face"] and "not_packaged" in caplog.text

    monkeypatch.setattr(sys.modules[__name__], "TWIN", replace(face))
    forget_what_is_installed()
    with pytest.raises(UserError, match="Two packages have a recipe called face"):
        registry.recipes()


def test_every_function_that_a_spec_names_exists():
    for spec in registry.recipes().values():
        for name in (spec.build, *(command.run for command in spec.commands.values())):
            assert callable(resolve_name(name))
