import pytest
import torch

from fulgurite.recipes.cli import main

from ..faults.jobs import job
from ..running import TINY, checkpoint, history, metrics

pytestmark = pytest.mark.usefixtures("cwd")

# Without gradient and decay, a step is the momentum's alone, whatever batches the processes draw.
COASTING = ["margin.scale=1e-20", "optimizer.weight_decay=0", "optimizer.momentum=0.5", "trainer.max_steps=4"]


def launch(*lines):
    for line in lines:
        status, output = job(line)
        assert status == 0, output


def centres_and_momentum(run):
    saved = checkpoint(run)
    states = saved["optimizer_states"][0]["state"]
    return saved["state_dict"]["head.centers"], states[max(states)]["momentum_buffer"]


@pytest.fixture(scope="module")
def runs(faces, tmp_path_factory):
    """The same three steps on two processes, with the head sharded and whole."""
    folder = tmp_path_factory.mktemp("ranks")
    line = [
        "train",
        *TINY,
        f"data.root={faces}",
        "trainer.devices=2",
        "data.batch_size=4",
        "margin=subcenter",
    ]
    line += ["trainer.max_steps=3", "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=1"]
    line += ["head.warmup_epochs=1", "optimizer.lr=0.001", "schedule=constant"]
    launch(
        [*line, f"output_dir={folder / 'sharded'}"],
        [*line, f"output_dir={folder / 'whole'}", "head.sharded=false"],
    )
    return folder


@pytest.mark.slow
def test_a_sharded_run_equals_one_with_all_centres_on_each_process(runs):
    sharded, whole = checkpoint(runs / "sharded"), checkpoint(runs / "whole")
    assert [len(run["optimizer_states"][0]["param_groups"]) for run in (sharded, whole)] == [2, 1]
    torch.testing.assert_close(sharded["state_dict"], whole["state_dict"], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(
        sharded["optimizer_states"][0]["state"], whole["optimizer_states"][0]["state"], rtol=1e-3, atol=1e-3
    )
    for column in ("train/loss", "train/accuracy", "train/lr"):
        assert history(runs / "sharded", column) == pytest.approx(history(runs / "whole", column), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 3])
def test_two_processes_checkpoint_resumes_on_any_number(devices, runs, cwd):
    line = ["train", f"resume={runs / 'sharded'}", f"trainer.devices={devices}", f"output_dir={cwd / 'on'}"]
    if devices == 1:
        assert main([*line, *COASTING]) == 0
    else:
        launch([*line, *COASTING])
    centres, momentum = centres_and_momentum(runs / "sharded")
    step = history(cwd / "on", "train/lr")[4] * momentum / 2
    assert centres.shape == (8 * 3, 9) and step.abs().max() > 1e-3
    torch.testing.assert_close(centres_and_momentum(cwd / "on"), (centres - step, momentum / 2))


@pytest.mark.slow
def test_it_is_evaluated_on_one(runs, cwd):
    assert (
        main(["eval", f"checkpoint={runs / 'sharded'}", "trainer=cpu", "logger=csv", "output_dir=out"]) == 0
    )
    assert metrics(cwd / "out", "val/") == pytest.approx(metrics(runs / "sharded", "val/"), abs=1e-5)
