import os

import pytest
import torch

from fulgurite.recipes.config import planning
from fulgurite.recipes.face.metrics import Scorer
from fulgurite.recipes.tracking.report import Report

from ..running import checkpoint, metrics, refusal, train

pytestmark = pytest.mark.usefixtures("cwd")


@pytest.mark.slow
def test_a_checkpoint_says_what_it_is_in_plain_values(trained, faces):
    about = checkpoint(trained)["fulgurite"]
    assert (about["format"], about["recipe"], len(about["class_names"])) == (2, "face", 8)
    assert about["settings"]["choices"]["margin"] == "cosface"
    assert about["settings"]["values"]["data.root"] == str(faces)
    for file in (trained / "checkpoints").iterdir():
        assert file.name in ("last.ckpt", "best.ckpt")
        assert b"_target_" not in file.read_bytes()


def test_best_is_the_highest_and_metrics_are_the_last(faces, tmp_path, monkeypatch):
    scores = iter([0.99, 0.6, 0.9, 0.7])  # the first is the untrained model's
    monkeypatch.setattr(Scorer, "__call__", lambda *_: Report({"accuracy": next(scores)}))
    run = train(faces, tmp_path / "run", "trainer.max_epochs=3")
    assert (checkpoint(run, "best")["global_step"], checkpoint(run)["global_step"]) == (10, 15)
    assert metrics(run)["val/accuracy"] == 0.7


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("values", "backbone._target_", "os.mkdir"),
        ("values", "backbone.width", {"_target_": "os.mkdir", "path": "ran"}),
        ("values", "backbone.width", [{"_target_": "os.mkdir", "path": "ran"}]),
        ("values", "backbone[_target_]", "os.mkdir"),
        ("values", "data.root", "${oc.env:HOME}"),
        ("values", "recipe", "run"),
        ("choices", "backbone", "../../elsewhere"),
        ("choices", "backbone._target_", "mkdir"),
    ],
)
def test_settings_that_name_code_are_refused(part, key, value, trained, capsys, cwd):
    content = checkpoint(trained)
    content["fulgurite"]["settings"][part][key] = value
    torch.save(content, "edited.ckpt")
    assert "not plain values" in refusal(capsys, "eval", "checkpoint=edited.ckpt")
    assert [path.name for path in cwd.iterdir()] == ["edited.ckpt"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("line", [["eval", "checkpoint=bad.ckpt"], ["train", "resume=bad.ckpt"]])
def test_files_that_are_not_ours_are_refused_by_name(line, trained, capsys, cwd):
    whole, content = (trained / "checkpoints" / "last.ckpt").read_bytes(), checkpoint(trained)
    for damaged in (b"", b"text", whole[: len(whole) // 2]):
        (cwd / "bad.ckpt").write_bytes(damaged)
        assert "bad.ckpt is damaged" in refusal(capsys, *line)
    for other, words in (
        (content | {"extra": MakesAFolder()}, "plain tensors"),
        (content["state_dict"], "not written by"),
        (torch.zeros(2), "not written by"),
        (content | {"fulgurite": {"format": 3}}, "Upgrade"),
    ):
        torch.save(other, "bad.ckpt")
        assert words in refusal(capsys, *line)
    assert [path.name for path in cwd.iterdir()] == ["bad.ckpt"]


def test_weights_of_another_shape_are_named(trained, capsys):
    message = refusal(capsys, "eval", f"checkpoint={trained}", "backbone.width=5")
    assert "[4, 3, 3, 3] in the file and [5, 3, 3, 3] in the model" in message


def test_a_checkpoint_cannot_pass_further_arguments_to_the_logger(trained, cwd):
    content = checkpoint(trained)
    saved = content["fulgurite"]["settings"]
    saved["choices"]["logger"] = "wandb"
    saved["values"] |= {"logger.project": "kept", "logger.settings.x_executable": "a-program"}
    torch.save(content, "edited.ckpt")
    logger = planning.plan("train", ["resume=edited.ckpt", "+logger.notes=typed"]).config["logger"]
    assert (logger["project"], logger["notes"], logger.get("settings")) == ("kept", "typed", None)
