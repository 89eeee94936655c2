"""SLURM, as its environment variables and a stand-in ``scontrol``."""

import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.data.loading.module import ShardedData
from fulgurite.recipes.training.distributed.slurm import check_tasks
from fulgurite.recipes.training.trainer import build_trainer

from ..running import checkpoint, contents, metrics, refusal
from .jobs import assert_same_run, job, side_by_side, started

REQUEUED = {"SLURM_RESTART_COUNT": "1"}


def task(rank=0, tasks=1, nodes=1, job_id=7):
    """What srun gives one task."""
    each = tasks // nodes
    values = {"JOB_ID": job_id, "JOB_NAME": "train.sh", "STEP_ID": 0, "NTASKS": tasks, "NNODES": nodes}
    values |= {"NODELIST": "127.0.0.1", "PROCID": rank, "LOCALID": rank % each, "NODEID": rank // each}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"ENVIRONMENT": "BATCH"}


def without(environment, *names):
    return {name: value for name, value in environment.items() if name.removeprefix("SLURM_") not in names}


@pytest.fixture
def enter(monkeypatch):
    def enter(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return enter


class Scontrol:
    """A script that notes its arguments. With ``environment`` it is the first on the path."""

    def __init__(self, folder):
        folder.mkdir()
        self.script, self._log = folder / "scontrol", folder / "scontrol.log"
        self.script.write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
        self.script.chmod(0o755)
        self.environment = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}

    def calls(self):
        return self._log.read_text().splitlines() if self._log.exists() else []


@pytest.fixture
def scontrol(tmp_path):
    return Scontrol(tmp_path / "bin")


@pytest.mark.parametrize(
    ("environment", "overrides", "cure"),
    [
        (task(tasks=4), [], "trainer.devices=4 trainer.num_nodes=1"),
        (task(tasks=4) | {"SLURM_NTASKS_PER_NODE": "4"}, ["trainer.devices=2"], "--ntasks-per-node=2"),
        (task(), ["trainer.devices=4"], "--ntasks-per-node=4"),
        (task(3, tasks=4, nodes=2), ["trainer.devices=4"], "trainer.devices=2 trainer.num_nodes=2"),
        (task(tasks=2), ["trainer.devices=2", "trainer.num_nodes=2"], "--nodes=2"),
        (task(tasks=3, nodes=2), ["trainer.num_nodes=2"], "unevenly"),
        (
            task(tasks=4, nodes=2) | {"SLURM_STEP_TASKS_PER_NODE": "3,1"},
            ["trainer.devices=2", "trainer.num_nodes=2"],
            "unevenly",
        ),
        (without(task(tasks=2), "STEP_ID"), ["trainer.devices=2"], "Put srun"),
        ({"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "mine"}, ["trainer.devices=2"], "Put srun"),
    ],
)
def test_tasks_that_do_not_fit_get_their_cure(environment, overrides, cure, line, folder, enter, capsys):
    enter(environment)
    assert cure in refusal(capsys, *line("face", folder, *overrides))
    assert not folder.exists()


@pytest.mark.parametrize(
    ("environment", "devices", "nodes", "rank"),
    [
        (task(2, tasks=3), 3, 1, 2),
        (task(3, tasks=4, nodes=2) | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, 2, 2, 3),
        (without(task(), "STEP_ID"), 1, 1, 0),
        (task() | {"SLURM_JOB_NAME": "interactive"}, 4, 1, 0),
        (without(task(), "NTASKS"), 4, 1, 0),
        (task() | {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}, 2, 1, 1),
    ],
)
def test_tasks_that_fit_use_every_device(environment, devices, nodes, rank, enter, monkeypatch):
    monkeypatch.setattr("lightning.fabric.utilities.rank_zero.rank_zero_only.rank", 0)  # to have it back
    enter(environment)
    overrides = ["recipe=face", "trainer=cpu", f"trainer.devices={devices}", f"trainer.num_nodes={nodes}"]
    trainer = build_trainer(planning.plan("train", overrides).config["trainer"])
    check_tasks(trainer)
    assert (trainer.global_rank, trainer.world_size) == (rank, devices * nodes)


@pytest.mark.parametrize(("tasks", "cores", "workers"), [(4, 12, 12), (4, 48, 12), (1, 12, 3)])
def test_a_rank_decodes_on_the_cores_of_its_task(tasks, cores, workers, enter, monkeypatch):
    monkeypatch.setattr("fulgurite.recipes.data.loading.module.available_cores", lambda: cores)
    enter({"SLURM_CPUS_PER_TASK": "12", "SLURM_STEP_NUM_TASKS": str(tasks)})
    data = ShardedData(batch_size=2, num_workers=None, seed=0)
    data.trainer = SimpleNamespace(num_devices=4, world_size=4, global_rank=0)
    assert data.workers() == workers


def test_a_command_for_one_device_runs_in_any_job(unbroken, faces, cwd, enter):
    run = unbroken("face")
    enter(without(task(tasks=4), "STEP_ID"))
    assert main(["predict", f"checkpoint={run}", f"input={faces / 'person0'}", "output_dir=out"]) == 0


def test_anothers_hpc_checkpoint_is_never_loaded(line, unbroken, folder, cwd, enter):
    expected, stranger = unbroken("face"), checkpoint(unbroken("face"))
    for weight in stranger["state_dict"].values():
        weight.fill_(1)
    torch.save(stranger, cwd / "hpc_ckpt_1.ckpt")
    enter(task())
    assert main(line("face", folder)) == 0
    assert_same_run(folder, expected)
    assert main(["eval", f"checkpoint={folder}", "trainer=cpu", "logger=csv", "output_dir=out"]) == 0
    assert metrics(cwd / "out", "val/") == pytest.approx(metrics(expected, "val/"), abs=1e-5)


@pytest.mark.slow
def test_sigusr1_saves_and_requeues_and_the_job_finds_its_run(line, unbroken, cwd, scontrol):
    command = line("face", "null", "data.num_workers=2", "data.cache_gib=0")
    array = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}
    ours = task() | array | scontrol.environment
    status, output = job(command, ours, at="batch", n=3, do="signal USR1 group")
    (folder,) = cwd.glob("outputs/*")
    assert (status, scontrol.calls()) == (128 + signal.SIGUSR1, ["requeue 5_2"]), output
    assert checkpoint(folder)["global_step"] == 3 and not list(cwd.rglob("hpc_ckpt*"))

    before = contents(folder)
    assert job(command, ours | REQUEUED | {"SLURM_ARRAY_TASK_ID": "3"}).status == 0
    assert contents(folder) == before

    status, output = job(command, ours | REQUEUED)
    assert status == 0 and "Resuming from step 3" in output and len(list(cwd.glob("outputs/*"))) == 2
    assert_same_run(folder, unbroken("face"))


@pytest.mark.slow
def test_two_tasks_requeue_once_and_continue(line, folder, cwd, scontrol):
    tasks = [task(rank, tasks=2) | scontrol.environment for rank in (0, 1)]
    command = line("face", folder, "trainer.devices=2", "data.batch_size=4")
    ended = side_by_side(command, tasks, {1: {"at": "batch", "n": 2, "do": "signal USR1 self"}})
    assert [rank.status for rank in ended] == [128 + signal.SIGUSR1, 0], ended
    assert scontrol.calls() == ["requeue 7"] and "2 × cpu" in ended[0].output
    ended = side_by_side(command, [own | REQUEUED for own in tasks])
    assert [rank.status for rank in ended] == [0, 0] and "Resuming from step 2" in ended[0].output
    assert checkpoint(folder)["global_step"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("batch", [2, 8], ids=["without a checkpoint", "with one"])
def test_a_killed_job_continues_and_no_other_takes_its_folder(batch, line, unbroken, folder, enter, capsys):
    expected, command = unbroken("face"), line("face", folder)
    assert job(command, task(), at="batch", n=batch, do="kill").status == -signal.SIGKILL
    for environment, more in ((task(), []), (task(job_id=8) | REQUEUED, []), (task(), ["seed=1"])):
        enter(environment)
        assert "already holds a run" in refusal(capsys, *command, *more)
    assert main(command) == 0
    assert_same_run(folder, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "batch", "step"), [("best", 2, 5), ("best", 7, 10), ("branch", 2, 5), ("branch", 7, 10)]
)
def test_a_job_that_resumed_goes_on_from_its_own_latest_step(
    start, batch, step, line, folder, cwd, enter, capsys
):
    assert main(line("face", folder, "trainer.max_epochs=1")) == 0
    best = folder / "checkpoints" / "best.ckpt"
    early = best.read_bytes()
    assert main(["train", f"resume={folder}", "trainer.max_epochs=4"]) == 0
    best.write_bytes(early)
    target = cwd / "branch" if start == "branch" else folder
    command = ["train", f"resume={best}", "trainer.max_epochs=3", f"output_dir={target}"]
    job(command, task(), at="batch", n=batch, do="kill")
    enter(task() | REQUEUED)
    assert main(command) == 0
    assert f"Resuming from step {step}." in capsys.readouterr().out
    assert checkpoint(target)["global_step"] == 15
    assert checkpoint(folder, "last" if start == "branch" else "last-step20")["global_step"] == 20


@pytest.mark.slow
def test_a_whole_script_can_be_repeated(line, unbroken, folder, cwd, enter):
    weights = shutil.copy(unbroken("face") / "checkpoints" / "last.ckpt", cwd)
    script = [
        line("face", folder, f"weights={weights}", "trainer.max_epochs=1"),
        ["train", f"resume={folder}", "trainer.max_epochs=2"],
        ["eval", f"checkpoint={folder}", "trainer=cpu", "logger=csv", "output_dir=measured"],
    ]
    enter(task())
    assert not any(map(main, script))
    before = contents(folder / "checkpoints"), metrics(cwd / "measured")
    enter(REQUEUED)
    assert not any(map(main, script))
    assert (contents(folder / "checkpoints"), metrics(cwd / "measured")) == before


def test_a_job_that_saved_nothing_is_not_requeued(line, folder, scontrol):
    _, output = job(line("face", folder), task() | scontrol.environment, at="start", do="signal USR1 self")
    assert "not requeued" in output and scontrol.calls() == []


def test_a_refusal_by_scontrol_is_passed_on(line, folder, scontrol):
    scontrol.script.write_text("#!/bin/sh\necho Requested operation is presently disabled >&2\nexit 1\n")
    _, output = job(line("face", folder), task() | scontrol.environment, at="batch", do="signal USR1 self")
    assert "failed: Requested operation is presently disabled" in output and "Continue with" in output


@pytest.mark.slow
def test_a_sweep_is_requeued_once_and_continues_in_its_folder(line, cwd, enter, scontrol):
    command = line("face", "null", "-m", "trainer.max_epochs=1000000,1")
    enter(task() | scontrol.environment)
    with started([sys.executable, "-m", "fulgurite.recipes.cli", *command]) as sweep:
        while not list(cwd.glob("outputs/*/0/checkpoints/last.ckpt")):
            assert sweep.stdout.readline()
        os.killpg(sweep.pid, signal.SIGUSR1)
        assert "Requeued SLURM job 7" in sweep.stdout.read()
    (folder,) = cwd.glob("outputs/*")
    assert scontrol.calls() == ["requeue 7"]
    enter(REQUEUED)
    with started([sys.executable, "-m", "fulgurite.recipes.cli", *command]) as sweep:
        expected = f"Resuming from step {checkpoint(folder / '0')['global_step']}.\n"
        assert next(words for words in sweep.stdout if words.startswith(("Resuming", "Epoch"))) == expected
