"""Going back to an earlier checkpoint, and two processes that want one run."""

import errno
import fcntl
import os
import shutil
import signal
import sys

import pytest

from fulgurite.recipes import UserError
from fulgurite.recipes.cli import main
from fulgurite.recipes.commands import runner
from fulgurite.recipes.config import planning
from fulgurite.recipes.config.overrides import quote
from fulgurite.recipes.system.lock import LOCK

from ..running import checkpoint, contents, refusal
from .jobs import resume, started

# Its forked child stands for a loader's worker, which outlives a kill.
HOLDER = """
import os, pathlib, sys, time
from fulgurite.recipes.system.lock import locked
with locked(pathlib.Path(sys.argv[1])):
    if os.fork():
        print("held")
    time.sleep(900)
"""


@pytest.fixture
def run(unbroken, folder):
    """Ten steps long."""
    return shutil.copytree(unbroken("face"), folder)


@pytest.fixture
def early_best(run):
    """The run goes on to step 20, and is never again as good as at step 10."""
    best = run / "checkpoints" / "best.ckpt"
    early = best.with_name("last.ckpt").read_bytes()
    resume(run, "trainer.max_epochs=4")
    best.write_bytes(early)
    return best


def names(run):
    return sorted(file.stem for file in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_each_later_checkpoint_is_kept_whole(run, early_best, capfd):
    early, kept = early_best.read_bytes(), {}
    for name, rate in (("last-step20", 0.01), ("last-step20-2", 0.02)):
        kept[name] = early_best.with_stem("last").read_bytes()
        early_best.write_bytes(early)
        resume(early_best, "trainer.max_epochs=4", f"optimizer.lr={rate}")
        assert f"{name}.ckpt" in capfd.readouterr().err
    assert names(run) == ["best", "last", *kept]
    assert {name: early_best.with_stem(name).read_bytes() for name in kept} == kept
    assert checkpoint(run)["fulgurite"]["settings"]["values"]["optimizer.lr"] == 0.02


def test_going_back_without_a_save_changes_no_checkpoint(run, early_best, capsys):
    before = contents(run / "checkpoints")
    refusal(capsys, "train", f"resume={early_best}", "trainer.max_epochs=4", "trainer.val_check_interval=99")
    assert contents(run / "checkpoints") == before


@pytest.mark.parametrize("is_damaged", [False, True])
def test_no_copy_is_made_of_the_same_step_or_of_a_damaged_file(is_damaged, run):
    best = shutil.copy(run / "checkpoints" / "last.ckpt", run / "checkpoints" / "best.ckpt")
    if is_damaged:
        os.truncate(best.with_stem("last"), 100)
    resume(best, "trainer.max_epochs=3")
    assert (names(run), checkpoint(run)["global_step"]) == (["best", "last"], 15)


def test_a_live_run_is_not_resumed_and_a_killed_one_is(run, cwd, capsys):
    with started([sys.executable, "-c", HOLDER, run]) as holder:
        assert holder.stdout.readline() == "held\n"
        before = contents(run)
        for source in (run, run / "checkpoints" / "best.ckpt"):
            assert "still going" in refusal(capsys, "train", f"resume={source}", "trainer.max_epochs=3")
        resume(run, "trainer.max_epochs=3", f"output_dir={cwd / 'branch'}")
        assert contents(run) == before
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        resume(run, "trainer.max_epochs=3")
    assert checkpoint(run)["global_step"] == 15 and not (run / LOCK).exists()


@pytest.mark.parametrize("is_new", [True, False])
def test_a_run_holds_its_folder_while_it_trains(is_new, line, run, cwd, monkeypatch):
    said, folder = [], cwd / "new" if is_new else run

    def try_from_another_process(*_):
        with started([sys.executable, "-c", HOLDER, folder]) as other:
            said.extend(next(words for words in other.stdout if "held" in words or "going" in words).split())

    monkeypatch.setattr("fulgurite.recipes.training.task.Task.on_fit_end", try_from_another_process)
    assert main(line("face", folder) if is_new else ["train", f"resume={folder}"]) == 0
    assert "going," in said


def test_a_run_that_moved_on_after_it_was_read_is_not_rewound(run):
    stale = planning.plan("train", [f"resume={quote(str(run))}", "trainer.max_epochs=3"])
    resume(run, "trainer.max_epochs=4")
    before = contents(run)
    with pytest.raises(UserError, match="to step 20 while this one was starting"):
        runner.run(stale)
    assert contents(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("locks", ["none", "for each machine"])
def test_without_shared_locks_a_live_run_is_refused_and_a_killed_one_resumed(locks, run, monkeypatch, capsys):
    def lockf(*_):
        if locks == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", lockf)
    if locks != "none":
        monkeypatch.setattr("socket.gethostname", lambda: "another-node")
    with started([sys.executable, "-c", HOLDER, run]) as holder:
        assert holder.stdout.readline() == "held\n"
        assert "still going" in refusal(capsys, "train", f"resume={run}", "trainer.max_epochs=3")
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        monkeypatch.setattr("fulgurite.recipes.system.lock._HEARTBEAT_SECONDS", 0.01)
        resume(run, "trainer.max_epochs=3")
    assert checkpoint(run)["global_step"] == 15 and not (run / LOCK).exists()
