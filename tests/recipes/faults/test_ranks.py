"""Two ranks, with a sharded head: a save needs both, at the same step."""

import pytest
from lightning import Trainer

from fulgurite.recipes.config import planning
from fulgurite.recipes.training.trainer import build_trainer

from ..running import checkpoint
from .jobs import assert_same_run, job, printed_command


def ranks(line, **fault):
    return job([*line, "trainer.devices=2"], **fault)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(line, folder, cwd):
    overrides = ("data.batch_size=7", "data.holdout=0.25")  # rank 0 has two validation batches, rank 1 one
    assert ranks(line("face", cwd / "unbroken", *overrides, "checkpoint_minutes=0")).status == 0
    status, output = ranks(line("face", folder, *overrides), at="batch", n=2, do="signal TERM self", rank=1)
    assert (status, output.count("Stopped by"), checkpoint(folder)["global_step"]) == (143, 1, 2)
    status, output = ranks(printed_command(output), at="validation", n=2, do="signal INT group", rank=0)
    assert (status, output.count("Stopped by"), checkpoint(folder)["global_step"]) == (130, 1, 3)
    assert ranks(printed_command(output)).status == 0
    assert_same_run(folder, cwd / "unbroken")


def test_callbacks_stop_all_ranks_early_and_save_their_shards(line, folder):
    callbacks = ["callbacks=[early_stopping,lr_monitor]", "callbacks.early_stopping.patience=1"]
    callbacks += ["+callbacks.ckpt._target_=lightning.pytorch.callbacks.ModelCheckpoint"]
    never_better = ["callbacks.early_stopping.min_delta=9", "trainer.max_epochs=9"]
    status, output = ranks(line("face", folder, *callbacks, *never_better))
    assert (status, output.count("Stopped early"), checkpoint(folder)["epoch"]) == (0, 1, 1), output
    assert len(list(folder.glob("callbacks/checkpoints/epoch=1-*.ckpt"))) == 1


def test_one_ranks_error_is_the_only_one_and_comes_last(line, folder):
    status, output = ranks(line("classify", folder), at="batch", n=2, do="refuse", rank=1)
    assert (status, output.count("error: ")) == (1, 1)
    assert output.splitlines()[-2] == "error: This rank alone met a bad file."


def test_a_killed_rank_is_named(line, folder):
    status, output = ranks(line("wsddn", folder), at="batch", n=2, do="die", rank=1)
    assert status == 1 and "error: Rank 1 was killed" in output and "data.batch_size (now 4)" in output


def test_lightnings_own_broadcast_after_each_step_is_off(monkeypatch):
    """It reads a flag back from the device, and so waits for the whole step."""
    sent = []
    monkeypatch.setattr("torch.distributed.broadcast", lambda *_, **__: sent.append(True))
    ours = build_trainer(planning.plan("train", ["recipe=face", "trainer=cpu"]).config["trainer"])
    for trainer, broadcasts in ((ours, 0), (Trainer(accelerator="cpu", logger=False), 1)):
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()
        assert len(sent) == broadcasts
