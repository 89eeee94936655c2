from pathlib import Path
from typing import ClassVar

import pytest
import torch
from lightning import Callback

from fulgurite.recipes import UserError
from fulgurite.recipes.cli import main
from fulgurite.recipes.face.task import FaceTask

from ..faults.jobs import assert_same_run, resume, rows
from ..faults.saboteur import skip_charts
from ..running import TINY, checkpoint, history, metrics, refusal, train
from ..wsddn import test_recipe as wsddn

SHORT = ("trainer.limit_train_batches=2", "trainer.num_sanity_val_steps=0")
NEVER_BETTER = (
    "callbacks=early_stopping",
    "callbacks.early_stopping.patience=2",
    "callbacks.early_stopping.min_delta=9",
)
MODEL_CHECKPOINT = "+callbacks.ckpt._target_=lightning.pytorch.callbacks.ModelCheckpoint"


def own(name):
    return f"+callbacks.mine._target_={__name__}.{name}"


class Watch(Callback):
    seen: ClassVar[dict] = {}

    def __init__(self, x: int = 0):
        self.seen.clear()
        self.seen["x"], self.batches = x, 0

    def on_train_batch_end(self, trainer, task, *_):
        self.batches += 1
        self.seen[trainer.global_step] = float(trainer.callback_metrics["train/loss"])
        task.log("batches", float(self.batches))

    def on_validation_end(self, trainer, task):
        self.seen["val"] = float(trainer.callback_metrics["val/accuracy"])

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Fail(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4:
            raise UserError("Cut off.")


class StopAtEpochEnd(Callback):
    def on_train_epoch_end(self, trainer, task):
        trainer.should_stop = True


class KeepsPath(Callback):
    def state_dict(self):
        return {"files": [Path()]}


def test_a_users_callback_sees_the_metrics_and_logs_its_own(faces, tmp_path):
    run = train(faces, tmp_path, own("Watch"), "+callbacks.mine.x=3", "trainer.max_steps=5")
    assert Watch.seen.keys() == {"x", "val", 1, 2, 3, 4, 5} and Watch.seen["x"] == 3
    assert history(run, "train/loss") == {step: Watch.seen[step] for step in (2, 4, 5)}
    assert history(run, "batches") == {2: 2, 4: 4, 5: 5}
    assert Watch.seen["val"] == metrics(run)["val/accuracy"]
    assert b"_target_" not in (run / "checkpoints/last.ckpt").read_bytes()


def test_a_users_callback_resumes_only_if_its_class_is_named_again(faces, tmp_path, capsys):
    run = train(faces, tmp_path, own("Watch"), "+callbacks.mine.x=3", "trainer.max_steps=1")
    resume(run, own("Watch"), "trainer.max_steps=2")
    assert Watch.seen["x"] == 3 and metrics(run)["batches"] == 2
    assert "left out" not in capsys.readouterr().out
    resume(run, "trainer.max_steps=3")
    assert "callbacks.mine is left out" in capsys.readouterr().out and 3 not in Watch.seen


@pytest.mark.slow
def test_early_stopping_ends_the_run_and_resumes_its_count(faces, tmp_path, capsys):
    line = [*SHORT, *NEVER_BETTER, "trainer.max_epochs=9"]
    unbroken = train(faces, tmp_path / "unbroken", *line)
    assert list(history(unbroken, "val/accuracy")) == [2, 4, 6]
    assert checkpoint(unbroken)["global_step"] == 6 and (unbroken / "pictures/roc.png").exists()
    assert "Stopped early. Monitored metric val/accuracy" in capsys.readouterr().out

    run = tmp_path / "run"
    refusal(capsys, "train", *TINY, *line, own("Fail"), f"data.root={faces}", f"output_dir={run}")
    resume(run)
    resume(run)
    assert "raise the patience" in capsys.readouterr().out
    assert_same_run(run, unbroken)
    resume(run, "callbacks.early_stopping.patience=3")
    assert metrics(run)["step"] == 8
    resume(run, "callbacks=none", "trainer.max_epochs=6")
    assert metrics(run)["step"] == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "step"),
    [
        # It waits out the first stage's three epochs, and then counts the student's alone.
        ((*NEVER_BETTER, "callbacks.early_stopping.patience=1", "student.share=0.667"), 10),
        ([own("StopAtEpochEnd")], 2),
    ],
)
def test_a_detector_that_is_stopped_early_measures_corloc(stop, step, tmp_path, monkeypatch, capsys):
    skip_charts(monkeypatch.setattr)
    line = [*wsddn.TINY, *SHORT, *stop, f"data.root={wsddn.write_voc(tmp_path / 'voc')}"]
    assert main(["train", *line, "trainer.max_epochs=9", f"output_dir={(run := tmp_path / 'run')}"]) == 0
    assert metrics(run)["step"] == checkpoint(run)["global_step"] == step
    assert metrics(run, "train_set/") and "CorLoc" in capsys.readouterr().out
    assert sum("val/map" in row for row in rows(run)) == metrics(run)["epoch"]
    assert (run / "pictures/detections.png").exists()


@pytest.mark.slow
def test_a_stop_between_validations_is_validated_saved_and_resumed(faces, tmp_path):
    line = [*SHORT, "trainer.check_val_every_n_epoch=2"]
    run = train(faces, tmp_path / "run", *line, own("StopAtEpochEnd"))
    assert list(history(run, "val/accuracy")) == [2] and checkpoint(run)["global_step"] == 2
    resume(run)
    unbroken = checkpoint(train(faces, tmp_path / "unbroken", *line))
    torch.testing.assert_close(checkpoint(run)["state_dict"], unbroken["state_dict"], rtol=0, atol=0)


def test_a_metric_that_is_better_when_lower_needs_no_report(faces, tmp_path, monkeypatch, capsys):
    errors = iter([3.0, 1.0, 2.0, 2.5])

    monkeypatch.setattr("fulgurite.recipes.face.task.monitor_of", lambda _: "error")
    monkeypatch.setattr(FaceTask, "monitor_mode", "min")
    monkeypatch.setattr(
        FaceTask, "training_step", lambda task, batch: task.backbone(batch[0]).square().mean()
    )
    monkeypatch.setattr(FaceTask, "on_validation_epoch_end", lambda task: task.log("val/error", next(errors)))
    run = train(
        faces, tmp_path, *SHORT, *NEVER_BETTER[:2], "trainer.max_epochs=9", "trainer.log_every_n_steps=3"
    )
    assert (checkpoint(run, "best")["global_step"], checkpoint(run)["global_step"]) == (4, 8)
    summary = capsys.readouterr().out
    assert metrics(run, "val/") == {"val/error": 2.5} and "val/error 2.5000" in summary
    assert f"Training loss {history(run, 'train/loss')[6]:.3f} at step 6" in summary


@pytest.mark.slow
@pytest.mark.parametrize("bar", ["tqdm", "rich"])
def test_lightnings_bars_replace_ours_beside_other_callbacks(bar, faces, tmp_path, capsys):
    pytest.importorskip(bar)
    run = train(faces, tmp_path, f"callbacks=[{bar}_progress_bar,lr_monitor]", "trainer.max_steps=3")
    resume(run, "trainer.max_steps=6")
    output = "".join(capsys.readouterr())
    assert "train/loss" in output and "step/s" not in output
    (rate,) = (name for name in metrics(run) if name.startswith("lr-") and not name.endswith("pg2"))
    logged = history(run, "train/lr")
    assert history(run, rate) == {step - 1: logged[step] for step in (2, 4, 6)}


@pytest.mark.slow
def test_a_model_checkpoint_writes_files_that_resume_and_evaluate(faces, tmp_path):
    weights = [MODEL_CHECKPOINT.replace("ckpt", "weights"), "+callbacks.weights.save_weights_only=true"]
    weights += ["+callbacks.weights.filename=weights", "+callbacks.weights.monitor=auto"]
    every_epoch = [MODEL_CHECKPOINT, "+callbacks.ckpt.save_top_k=-1"]
    run = train(faces, tmp_path / "run", *SHORT, *every_epoch, *weights)
    assert {file.name for file in (run / "checkpoints").iterdir()} == {"last.ckpt", "best.ckpt"}
    saved = run / "callbacks/checkpoints"
    resume(f"'{saved / 'epoch=0-step=2.ckpt'}'", f"output_dir={(fork := tmp_path / 'fork')}")
    torch.testing.assert_close(checkpoint(fork)["state_dict"], checkpoint(run)["state_dict"], rtol=0, atol=0)
    line = ["trainer=cpu", "logger=csv", f"output_dir={tmp_path / 'eval'}"]
    assert main(["eval", f"checkpoint={saved / 'weights.ckpt'}", *line]) == 0
    assert metrics(tmp_path / "eval")["val/accuracy"] == max(history(run, "val/accuracy").values())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["callbacks=[lr_monitor,early_stoping]"], "Did you mean early_stopping"),
        (["callbacks.early_stopping.patience=1"], "comes with callbacks=early_stopping"),
        (["+callbacks.early_stopping.patience=1"], "Add callbacks=early_stopping"),
        (["+callbacks.mine.x=1"], "+callbacks.mine._target_="),
        (["+callbacks._target_=a.B"], "needs a name"),
        (["+callbacks.mine._target_=missing.Callback"], "missing.Callback cannot be imported"),
        ([own("Watch"), "+callbacks.mine.y=1"], f"callbacks.mine.y is not a setting of {__name__}.Watch"),
        (["+callbacks.mine._target_=argparse.Namespace"], "must derive from lightning.Callback"),
        ([own("Watch"), own("Watch").replace("mine", "other")], "state_key"),
        ([own("KeepsPath")], "holds a pathlib"),
        (["callbacks=early_stopping", "trainer.limit_val_batches=0"], "needs a validation"),
        (["callbacks=early_stopping", "callbacks.early_stopping.monitor=train/loss"], "mode=min"),
        ([MODEL_CHECKPOINT, "+callbacks.ckpt.monitor=val/acuracy"], "Did you mean val/accuracy"),
        (
            ["callbacks=tqdm_progress_bar", "+callbacks.b._target_=lightning.pytorch.callbacks.ProgressBar"],
            "both progress bars",
        ),
    ],
)
def test_mistakes_are_worded_and_leave_no_folder(overrides, words, faces, tmp_path, capsys):
    line = [*TINY, *overrides, f"data.root={faces}", f"output_dir={tmp_path / 'run'}"]
    assert words in refusal(capsys, "train", *line)
    assert not (tmp_path / "run").exists()
