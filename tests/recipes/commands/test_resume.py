import shutil

import pytest
import torch

from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.face.task import FaceTask

from ..running import TINY, checkpoint, contents, history, metrics, refusal, train, write_faces

pytestmark = pytest.mark.usefixtures("cwd")


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved [1], é")


@pytest.fixture(autouse=True)
def _with_dropout(monkeypatch):
    """Make the weights depend on torch's global generator, as a backbone with dropout does."""
    step = FaceTask.training_step
    monkeypatch.setattr(
        FaceTask,
        "training_step",
        lambda task, batch: step(task, (torch.dropout(batch[0], 0.2, True), batch[1])),
    )


def cut_at(batch_number, monkeypatch, command):
    step = FaceTask.training_step

    def failing(task, batch):
        if task.trainer.fit_loop.total_batch_idx == batch_number:
            raise OSError("power cut")
        return step(task, batch)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="power cut"):
        patch.setattr(FaceTask, "training_step", failing)
        command()


def assert_same_run(resumed, unbroken):
    torch.testing.assert_close(
        checkpoint(resumed)["state_dict"], checkpoint(unbroken)["state_dict"], rtol=0, atol=0
    )
    speed = {"train/images_per_second": 0}
    assert metrics(resumed) | speed == metrics(unbroken) | speed


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["trainer.val_check_interval=3", "optimizer=adamw"],
        ["trainer.accumulate_grad_batches=2", "augment=elastic"],
        ["trainer.limit_val_batches=0"],
        ["margin=adaface", "head.warmup_epochs=2.5", "trainer.val_check_interval=3"],
        ["margin=elasticface", "head.sample_rate=0.6", "data.batch_size=4", "trainer.val_check_interval=4"],
    ],
)
def test_an_interrupted_run_resumes_to_the_unbroken_one(overrides, faces, tmp_path, monkeypatch):
    overrides = ["trainer.max_epochs=3", *overrides]
    unbroken, broken = train(faces, tmp_path / "unbroken", *overrides), tmp_path / "broken"
    cut_at(9, monkeypatch, lambda: train(faces, broken, *overrides))
    assert main(["train", f"resume={broken}"]) == 0
    assert_same_run(broken, unbroken)
    assert history(broken, "train/loss") == history(unbroken, "train/loss")


@pytest.mark.parametrize("stop", [3, 5, 7])
def test_a_run_stopped_at_any_step_can_be_extended(stop, faces, tmp_path):
    line = ["schedule=constant", "head.warmup_epochs=1.8"]
    unbroken = train(faces, tmp_path / "unbroken", *line)
    stopped = train(faces, tmp_path / "stopped", *line, f"trainer.max_steps={stop}")
    assert main(["train", f"resume={stopped}/checkpoints/last.ckpt", "trainer.max_steps=-1"]) == 0
    assert_same_run(stopped, unbroken)


def test_overrides_reach_the_optimizer_and_the_schedule(copied):
    line = ["trainer.max_epochs=4", "optimizer.lr=0.02", "optimizer.momentum=0.5"]
    assert main(["train", f"resume={copied}", *line]) == 0
    rates = history(copied, "train/lr")
    assert list(rates) == list(range(2, 21, 2))
    assert rates[12] == pytest.approx(0.02 * (1 - 11 / 20))
    groups = checkpoint(copied)["optimizer_states"][0]["param_groups"]
    assert [(group["momentum"], group["initial_lr"]) for group in groups] == [(0.5, 0.02)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "per_epoch"), [(20, 2), (4, 10)])
def test_another_batch_size_continues_the_schedule_from_the_same_epoch(batch_size, per_epoch, copied):
    line = ["trainer.max_epochs=4", f"data.batch_size={batch_size}", "trainer.log_every_n_steps=1"]
    assert main(["train", f"resume={copied}", *line]) == 0
    rates = history(copied, "train/lr")
    assert max(rates) == 10 + 2 * per_epoch
    assert (rates[11], rates[max(rates)]) == pytest.approx((0.05, 0.1 / (4 * per_epoch)))


def test_another_optimizer_and_folder_leave_the_first_run_alone(copied, tmp_path):
    line = ["trainer.max_epochs=3", "optimizer=adamw", f"output_dir={tmp_path / 'fork'}"]
    assert main(["train", f"resume={copied}", *line]) == 0
    assert (metrics(copied)["step"], metrics(tmp_path / "fork")["step"]) == (10, 15)
    assert "exp_avg" in checkpoint(tmp_path / "fork", "best")["optimizer_states"][0]["state"][0]


def test_a_group_override_wins_where_it_differs_and_keeps_the_rest(faces, tmp_path):
    run = train(faces, tmp_path / "run", "margin.m3=0.3", "margin.scale=9", "+trainer.min_steps=1")
    config = planning.plan("train", [f"resume={run}", "margin=arcface", "trainer=ddp"]).config
    assert [config["margin"][name] for name in ("m2", "m3", "scale")] == [0.5, 0.0, 9]
    assert [config["trainer"][name] for name in ("strategy", "accelerator", "max_epochs")] == [
        "ddp",
        "auto",
        2,
    ]
    repeated = planning.plan("train", [*TINY, f"resume={run}", "margin=cosface"]).config
    assert (repeated["margin"]["m3"], repeated["trainer"]["min_steps"]) == (0.3, 1)


def test_a_finished_run_says_so_and_keeps_its_results(copied, trained, capsys):
    assert main(["train", f"resume={copied}"]) == 0
    assert "had finished" in capsys.readouterr().out
    assert_same_run(copied, trained)


def test_other_identities_are_refused(copied, trained, tmp_path, capsys):
    others = write_faces(tmp_path / "others", people=8, prefix="other")
    message = refusal(capsys, "train", f"resume={copied}", f"data.root={others}", f"data.val_root={others}")
    assert "Resume on the same data" in message
    assert_same_run(copied, trained)


@pytest.mark.parametrize(("in_a_run", "name"), [(False, "last.ckpt"), (True, "borrowed.ckpt")])
def test_a_copy_in_another_checkpoints_folder_overwrites_nothing_there(in_a_run, name, trained, copied, cwd):
    if not in_a_run:
        (copied / "config.yaml").write_text("project: mine\n")
    copy = shutil.copy(trained / "checkpoints" / "last.ckpt", copied / "checkpoints" / name)
    before = contents(copied)
    assert main(["train", f"resume={copy}", "trainer.max_steps=11", "trainer.max_epochs=3"]) == 0
    assert contents(copied) == before
    assert [metrics(run)["step"] for run in cwd.glob("outputs/*")] == [11]


@pytest.mark.slow
def test_a_run_without_validation_resumes_time_after_time(faces, tmp_path, monkeypatch):
    overrides = ["trainer.max_epochs=5", "data.holdout=0"]  # 7 batches an epoch
    unbroken, broken = train(faces, tmp_path / "unbroken", *overrides), tmp_path / "broken"
    cut_at(9, monkeypatch, lambda: train(faces, broken, *overrides))
    for batch_number in (16, 23):
        cut_at(batch_number, monkeypatch, lambda: main(["train", f"resume={broken}"]))
    for _ in range(2):  # the second finds it finished
        assert main(["train", f"resume={broken}"]) == 0
        assert_same_run(broken, unbroken)
