import csv
import importlib.util
import os
import signal
import sys
import textwrap
import threading
import time
from types import SimpleNamespace

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

from fulgurite.recipes.cli import main
from fulgurite.recipes.commands import sweep_job
from fulgurite.recipes.commands.multirun import Sweep
from fulgurite.recipes.config.overrides import parse

from ..running import TINY, checkpoint, metrics, refusal, wandb_records

pytestmark = pytest.mark.usefixtures("cwd")

# Stands in for the command, which takes long to import. The seed gives the score; 13 fails, and 99 waits.
STAND_IN = """
    import json, os, pathlib, signal, sys, time
    typed = dict(word.split("=", 1) for word in sys.argv[2:])
    folder, seed = pathlib.Path(typed["output_dir"].strip("'")), int(typed["seed"])
    if seed == 13:
        sys.exit(1)
    folder.mkdir()
    signal.signal(signal.SIGTERM, lambda *_: ((folder / "saved").touch(), sys.exit(143)))
    (folder / "group").write_text(os.environ["WANDB_RUN_GROUP"])
    (folder / "pid").write_text(str(os.getppid()))
    (folder / "metrics.json").write_text(json.dumps({"val/accuracy": 0, "val/recall_at_1": 0.5, "step": 1}))
    time.sleep(600 * (seed == 99))
    score = {"monitor": "val/accuracy", "mode": typed.get("logger.project", "max"), "score": seed / 10}
    pathlib.Path(os.environ["FULGURITE_IN_A_SWEEP"]).write_text(json.dumps(score))
"""
LINE = ("train", "-m", "recipe=face", "output_dir=a, sweep")
LAUNCHERS = {
    "basic": [],
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10"],
}


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(sweep_job, "PROGRAM", (sys.executable, "-S", "-c", textwrap.dedent(STAND_IN)))


def launcher_line(name):
    if name != "basic":
        pytest.importorskip(f"hydra_plugins.hydra_{name}_launcher")
    return LAUNCHERS[name]


def table(folder):
    with (folder / "sweep.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def once_it_exists(file, action):
    def wait():
        while not (file.exists() and file.read_text()):
            time.sleep(0.02)
        action()

    threading.Thread(target=wait, daemon=True).start()


def test_sweeps_expand_in_hydras_grammar(cwd):
    def jobs(*arguments):
        return Sweep("train", parse(arguments, multirun=True)).jobs

    (cwd / "a,b").mkdir()
    assert sorted(jobs("margin=glob(c*)", "seed=range(2)", "data.root=a,b", "data.image_size=[3,5]")) == [
        [f"margin={margin}", f"seed={seed}", "data.root='a,b'", "data.image_size=[3,5]"]
        for margin in ("combined", "cosface", "cosface_mild")
        for seed in (0, 1)
    ]
    assert jobs("data.root=c,d é") == [["data.root='c'"], ["data.root='d é'"]]
    assert jobs("+hydra.sweeper.params={seed:'1,2'}") == [["seed=1"], ["seed=2"]]


def test_a_users_own_group_can_set_up_the_sweep(cwd, capsys):
    (cwd / "search").mkdir()
    (cwd / "search" / "mine.yaml").write_text(
        "# @package _global_\nhydra: {sweeper: {params: {seed: '4,5'}}}\n"
    )
    assert main([*LINE, f"hydra.searchpath=['file://{cwd}']", "+search=mine", "--cfg", "job"]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "seed" in line] == ["seed: 4", "seed: 5"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("hydra/launcher=joblib", "hydra/launcher is for sweeps, and would be ignored here. Add -m"),
        ("hydra.launcher.n_jobs=2", "Add -m"),
        ("hydra/sweeper=basic", "Add -m"),
        ("-m hydra/job_logging=none", "has no effect here"),
        ("-m hydra.sweep.dir=there", "set output_dir=PATH"),
        ("-m hydra/launcher=basik", "is not installed. Did you mean basic?"),
        ("-m hydra/launcher=basic,joblib", "cannot be swept"),
        ("-m hydra.launcher.n_jobs=2", "hydra.launcher.n_jobs"),
        ("-m optimizer.lr=interval(0.1,1)", "hydra/sweeper=optuna"),
        ("-m margin=glob(nothing*)", "has no job"),
        ("-m backbone._target_=nowhere.Net", "cannot be imported"),
    ],
)
def test_a_mistake_is_named(line, words, capsys, cwd):
    assert words in refusal(capsys, "train", "recipe=face", *line.split())
    assert not list(cwd.iterdir())


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    "launcher", ["basic", *(pytest.param(name, marks=pytest.mark.slow) for name in ("joblib", "submitit"))]
)
def test_a_failed_job_stops_no_other_and_the_table_compares_them(launcher, cwd, capsys):
    assert main([*LINE, "seed=3,13,7", *launcher_line(launcher)]) == 1
    root = cwd / "a, sweep"
    assert list(cwd.iterdir()) == [root]
    assert {path.name for path in root.iterdir()} - {".submitit"} == {"0", "2", "multirun.yaml", "sweep.csv"}
    rows = table(root)
    assert list(rows[0]) == ["job", "seed", "val/accuracy", "val/recall_at_1", "best", "status", "folder"]
    assert [list(row.values()) for row in rows] == [
        ["0", "3", "0.3", "0.5", "", "done", str(root / "0")],
        ["1", "13", "", "", "", "failed", str(root / "1")],
        ["2", "7", "0.7", "0.5", "*", "done", str(root / "2")],
    ]
    assert "2 7 0.7000 0.5000 * done" in " ".join(capsys.readouterr().out.split())
    assert (root / "2" / "group").read_text() == root.name
    assert ((root / "2" / "pid").read_text() == str(os.getpid())) == (launcher == "basic")


@pytest.mark.usefixtures("stand_in")
def test_text_in_the_table_stays_text_and_the_lowest_can_be_best(cwd):
    assert main([*LINE, "seed=1,2", "logger.name='=1+1',b", "margin.m2=-0.5,0", "logger.project=min"]) == 0
    first = table(cwd / "a, sweep")[0]
    assert (first["logger.name"], first["margin.m2"], first["best"]) == ("'=1+1", "-0.5", "*")


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_signal_lets_the_running_jobs_save(launcher, cwd):
    line = [*LINE, "seed=99,99,99" if launcher != "submitit" else "seed=99", *launcher_line(launcher)]
    once_it_exists(cwd / "a, sweep" / "0" / "pid", lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert main(line) == 143
    assert (cwd / "a, sweep" / "0" / "saved").exists() and not (cwd / "a, sweep" / "2").exists()
    assert {row["status"] for row in table(cwd / "a, sweep")} == {"stopped"}


@pytest.mark.usefixtures("stand_in")
def test_a_job_saves_before_submitit_hears_of_the_time_limit(cwd):
    folder, had_saved = cwd / "a, sweep" / "0", []
    before = signal.signal(signal.SIGUSR2, lambda *_: had_saved.append((folder / "saved").exists()))
    try:
        once_it_exists(folder / "pid", lambda: os.kill(os.getpid(), signal.SIGUSR2))
        assert main([*LINE, "seed=99"]) == 1
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert had_saved == [True]


class Climber(Sweeper):
    """Asks for one job at a time and reads its score, as Optuna's sweeper does."""

    __module__ = "hydra_plugins.climber"
    scores: list[float]

    def __init__(self, direction, seeds):
        self.seeds = seeds

    def setup(self, **arguments):
        self.launcher = Plugins.instance().instantiate_launcher(**arguments)

    def sweep(self, arguments):
        fixed = [each for each in arguments if not each.startswith("seed=")]
        jobs = (self.launcher.launch([[*fixed, f"seed={seed}"]], n)[0] for n, seed in enumerate(self.seeds))
        Climber.scores = [job.return_value for job in jobs]


@pytest.mark.usefixtures("stand_in")
def test_another_sweeper_gets_each_jobs_score(cwd, capsys, monkeypatch):
    Plugins.instance().register(Climber)
    package = SimpleNamespace(climber=SimpleNamespace(Climber=Climber))
    monkeypatch.setitem(sys.modules, "hydra_plugins", package)
    node = {"_target_": "hydra_plugins.climber.Climber", "direction": "minimize", "seeds": [1]}
    ConfigStore.instance().store("climber", node, group="hydra/sweeper")
    line = [*LINE, "hydra/sweeper=climber", "hydra.sweeper.seeds=[4,13,6]"]
    assert "seed=-1 must be" in refusal(capsys, *line, "seed=int(interval(-1,20))")
    assert main([*line, "seed=int(interval(0,20))"]) == 1
    assert Climber.scores == [0.4, float("-inf"), 0.6]
    assert [row["seed"] + row["best"] for row in table(cwd / "a, sweep")] == ["4", "13", "6*"]
    wrong_way = ["seed=0", "output_dir=other", "hydra.sweeper.direction=minimize"]
    assert "hydra.sweeper.direction=maximize" in refusal(capsys, *line, *wrong_way)


def test_no_job_starts_if_a_later_one_is_misspelt_or_its_folder_taken(capsys, cwd):
    assert "cosface?" in refusal(capsys, "train", "-m", *TINY, "margin=arcface,cosfase")
    (cwd / "sweep" / "1" / "checkpoints").mkdir(parents=True)
    assert "holds a run" in refusal(capsys, "train", *TINY, "-m", "seed=1,2", "output_dir=sweep")
    assert [path.name for path in cwd.rglob("*")] == ["sweep", "1", "checkpoints"]


def test_one_wandb_id_for_several_jobs_is_refused(capsys):
    assert "logger.group" in refusal(capsys, "train", "-m", *TINY, "seed=1,2", "logger=wandb", "+logger.id=a")


@pytest.mark.slow
def test_each_job_under_ddp_has_one_folder_and_one_finished_wandb_run(faces, cwd, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "inherited")
    logger = "wandb" if importlib.util.find_spec("wandb") else "csv"
    line = [*TINY, f"data.root={faces}", "trainer.devices=2", "data.batch_size=3", f"logger={logger}"]
    status = main(["train", "--multirun", *line, "margin=arcface,cosface", "output_dir=a sweep"])
    printed = "".join(capfd.readouterr())
    assert status == 0, printed
    assert printed.count("Done in") == printed.count("Holding out") == 2
    assert "warning" not in printed.lower()
    runs = sorted(cwd.glob("*/*/"))
    assert runs == [cwd / "a sweep" / "0", cwd / "a sweep" / "1"]
    for run, margin in zip(runs, ["arcface", "cosface"], strict=True):
        assert checkpoint(run)["fulgurite"]["settings"]["choices"]["margin"] == margin
        assert float(table(run.parent)[int(run.name)]["val/accuracy"]) == checkpoint(run)["fulgurite"]["best"]
        assert metrics(run)["step"] == 2 * (40 // 6)
        if logger == "wandb":
            assert [record.exit.exit_code for record in wandb_records(run) if record.HasField("exit")] == [0]
            assert {record.run.run_group for record in wandb_records(run) if record.HasField("run")} == {
                "a sweep"
            }
    if logger == "wandb":
        assert len({checkpoint(run)["fulgurite"]["wandb_id"] for run in runs} - {"inherited"}) == 2

    assert main(["eval", f"checkpoint={runs[0]}", "trainer=cpu", "logger=csv", "output_dir=alone"]) == 0
    assert metrics(cwd / "alone", "val/") == pytest.approx(metrics(runs[0], "val/"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit"])
def test_a_launcher_runs_the_real_command(launcher, trained, cwd):
    line = ["eval", "-m", f"checkpoint={trained}", "trainer=cpu", "logger=csv", *launcher_line(launcher)]
    assert main(line) == 0
    (root,) = cwd.glob("*/*")
    (row,) = table(root)
    assert float(row["val/accuracy"]) == metrics(trained)["val/accuracy"] and row["best"] == "*"
