import random
import re
import signal
from types import SimpleNamespace

import pytest

from fulgurite.recipes.cli import main
from fulgurite.recipes.training.callbacks import checkpointing

from ..running import checkpoint, refusal
from .jobs import RECIPES, assert_same_run, job, resume, rows

KILLED = -signal.SIGKILL
EVERY_STEP = "checkpoint_minutes=0"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_killed_at_a_random_moment_a_run_resumes_to_the_unbroken_one(recipe, line, unbroken, folder, cwd):
    counted = job(line(recipe, cwd / "counted", EVERY_STEP), at="call", n=0)
    calls = int(re.search(r"calls: (\d+)", counted.output)[1])
    assert_same_run(cwd / "counted", unbroken(recipe))
    moment = random.Random(recipe).randrange(1, calls * 9 // 10)
    assert job(line(recipe, folder, EVERY_STEP), at="call", n=moment).status == KILLED
    resume(folder)
    assert_same_run(folder, unbroken(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_kill_in_mid_save_leaves_the_step_before(recipe, line, unbroken, folder):
    assert job(line(recipe, folder, EVERY_STEP), at="save", n=3).status == KILLED
    assert (folder / "checkpoints" / ".last.ckpt.partial").exists()
    assert checkpoint(folder)["global_step"] == 2
    with (folder / "metrics.csv").open("a") as file:
        file.write("1")  # of a step's number, it could be the first digit
    resume(folder)
    assert_same_run(folder, unbroken(recipe))
    assert [row["step"] for row in rows(folder, "metrics-undone.csv")] == ["3"]


def test_undone_rows_add_up_over_several_resumes(line, folder):
    assert job(line("face", folder), at="batch", n=8).status == KILLED
    assert job(["train", f"resume={folder}"], at="batch", n=2).status == KILLED
    resume(folder)
    assert [row["step"] for row in rows(folder, "metrics-undone.csv")] == ["6", "7", "6"]


@pytest.mark.parametrize("timer", [EVERY_STEP, "checkpoint_minutes=null"])
def test_a_kill_between_the_two_checkpoints_loses_neither(timer, line, unbroken, folder):
    assert job(line("face", folder, timer), at="copy").status == KILLED
    resume(folder)
    assert_same_run(folder, unbroken("face"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_killed_before_any_checkpoint_starts_again(recipe, line, unbroken, folder, capsys):
    assert job(line(recipe, folder), at="batch", n=2).status == KILLED
    assert "continue that run with: fulgurite train resume=" in refusal(capsys, *line(recipe, folder))
    resume(folder / "checkpoints" / "last.ckpt" if recipe == "face" else folder)
    assert "no checkpoint yet" in capsys.readouterr().out
    assert_same_run(folder, unbroken(recipe))


def test_a_validation_amid_accumulation_is_saved_once_the_step_is_whole(line, unbroken, folder):
    overrides = ("trainer.accumulate_grad_batches=2", "trainer.val_check_interval=3")
    assert job(line("face", folder, *overrides), at="batch", n=5).status == KILLED
    assert [checkpoint(folder, name)["global_step"] for name in ("best", "last")] == [1, 2]
    resume(folder)
    assert_same_run(folder, unbroken("face", *overrides))


@pytest.mark.parametrize(
    ("minutes", "validation", "steps"),
    [("3", "1.0", [3, 5, 8, 10]), ("3", "0", [3, 5, 8, 10]), ("null", "0", [5, 10])],
)
def test_the_timer_counts_from_the_last_save(minutes, steps, validation, line, folder, monkeypatch):
    clock, saved, save = SimpleNamespace(now=0), [], checkpointing.RunCheckpoints._save

    def tick(*_):
        clock.now += 60

    def note(self, trainer, **options):
        saved.append(trainer.global_step)
        save(self, trainer, **options)

    monkeypatch.setattr(checkpointing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(checkpointing.RunCheckpoints, "on_train_batch_start", tick)
    monkeypatch.setattr(checkpointing.RunCheckpoints, "_save", note)
    overrides = [f"checkpoint_minutes={minutes}", f"trainer.limit_val_batches={validation}"]
    assert main(line("face", folder, *overrides)) == 0
    assert saved == steps


@pytest.mark.parametrize("minutes", ["-1", "soon"])
def test_a_bad_timer_is_refused(minutes, line, folder, capsys):
    assert "checkpoint_minutes=" in refusal(capsys, *line("face", folder, f"checkpoint_minutes={minutes}"))
