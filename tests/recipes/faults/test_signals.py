import os
import signal
import sys

import pytest

from fulgurite.recipes.cli import main

from ..running import checkpoint
from .jobs import assert_same_run, job, printed_command, resume, started

STATUS = {"INT": 130, "TERM": 143}
WORKERS = ("data.num_workers=2", "data.cache_gib=0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "step"),
    [("face", "INT", 2), ("classify", "TERM", 2), ("wsddn", "INT", 2), ("wsddn", "TERM", 4)],
)
def test_a_signal_to_the_whole_job_saves_first(recipe, name, step, line, unbroken, folder):
    status, output = job(line(recipe, folder, *WORKERS), at="batch", n=step, do=f"signal {name} group")
    assert status == STATUS[name], output
    assert f"Stopped by SIG{name}. last.ckpt holds step {step}." in output
    assert main([*printed_command(output), "data.num_workers=0"]) == 0
    assert_same_run(folder, unbroken(recipe))


@pytest.mark.slow
def test_so_does_one_while_workers_read_files_for_the_device(line, unbroken, folder):
    command = line("classify", folder, *WORKERS, "data.decode=device")
    status, output = job(command, at="batch", n=4, do="signal INT group")
    assert status == STATUS["INT"], output
    assert main(printed_command(output)) == 0
    assert_same_run(folder, unbroken("classify", "data.decode=device"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "batch", "step", "overrides"),
    [
        ("face", 1, 5, ()),
        ("classify", 3, 6, ()),
        ("wsddn", 3, 6, ()),
        ("face", 4, 7, ("trainer.max_steps=7",)),
    ],
)
def test_a_validation_is_cut_short_and_made_up_for(recipe, batch, step, overrides, line, unbroken, folder):
    status, _ = job(line(recipe, folder, *overrides), at="validation", n=batch, do="signal TERM self")
    saved = checkpoint(folder)
    assert (status, saved["global_step"], saved["fulgurite"]["validation_due"]) == (143, step, True)
    resume(folder)
    assert_same_run(folder, unbroken(recipe, *overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "step", "override"),
    [
        (3, 2, "trainer.accumulate_grad_batches=2"),
        (5, 5, "trainer.check_val_every_n_epoch=2"),
        (7, 7, "trainer.limit_val_batches=0"),
    ],
)
def test_the_step_in_hand_is_finished(batch, step, override, line, unbroken, folder):
    assert job(line("face", folder, override), at="batch", n=batch, do="signal TERM self").status == 143
    assert checkpoint(folder)["global_step"] == step
    resume(folder)
    assert_same_run(folder, unbroken("face", override))


def test_a_signal_in_mid_save_lets_it_end(line, folder):
    assert job(line("face", folder), at="copy", do="signal INT self").status == 130
    assert checkpoint(folder)["global_step"] == 5


def test_a_second_ctrl_c_stops_at_once(line, folder):
    status, output = job(line("face", folder), at="batch", n=7, do="insist")
    assert status == 130 and "Ctrl-C again" in output and "last.ckpt holds step 5" in output
    assert checkpoint(folder)["global_step"] == 5


@pytest.mark.slow
def test_before_the_first_step_ctrl_c_leaves_nothing_and_sigterm_a_run_to_resume(line, unbroken, folder):
    assert job(line("face", folder), at="start", do="signal INT group").status == 130
    assert not folder.exists()
    status, output = job(line("face", folder), at="start", do="signal TERM group")
    assert status == 143
    assert main(printed_command(output)) == 0
    assert_same_run(folder, unbroken("face"))


def test_sigterm_before_the_first_step_in_another_folder_leaves_it_free(unbroken, folder):
    command = ["train", f"resume={unbroken('face')}", "trainer.max_epochs=3", f"output_dir={folder}"]
    assert job(command, at="start", do="signal TERM self").status == 143
    assert main(command) == 0


def test_eval_ends_with_the_signals_status_and_leaves_nothing(unbroken, folder):
    command = ["eval", f"checkpoint={unbroken('face')}", "trainer=cpu", "logger=csv", f"output_dir={folder}"]
    assert job(command, at="validation", do="signal TERM self").status == 143
    assert not folder.exists()


@pytest.mark.slow
def test_a_sweep_passes_the_signal_on_and_starts_no_further_job(line, folder):
    endless = line("face", folder, "-m", "seed=1,2", "trainer.max_epochs=1000000")
    with started([sys.executable, "-m", "fulgurite.recipes.cli", *endless]) as process:
        while not (folder / "0" / "checkpoints" / "last.ckpt").exists():
            assert process.stdout.readline()
        os.kill(process.pid, signal.SIGTERM)
        output = process.stdout.read()
        assert process.wait() == 143
    assert f"last.ckpt holds step {checkpoint(folder / '0')['global_step']}." in output
    assert "stopped" in output and "Not started: 1 of 2" in output and not (folder / "1").exists()


def test_the_callers_handlers_come_back(line, folder):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert main(line("face", folder, "trainer.max_steps=1")) == 0
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
