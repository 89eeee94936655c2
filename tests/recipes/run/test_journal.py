import json
import math
import sys

import pytest
from omegaconf import OmegaConf
from PIL import Image

from ..commands import TINY, history, metrics, refusal, train, wandb_records

PICTURES = ["augmented", "roc", "scores"]


def test_the_folder_has_everything_whatever_the_logger(trained, faces):
    figures = metrics(trained)
    assert all(type(value) in (int, float) and math.isfinite(value) for value in figures.values())
    for name in ("train/loss", "train/accuracy", "train/images_per_second", "val/accuracy", "val/threshold"):
        assert history(trained, name)[10] == figures[name]
    config = OmegaConf.load(trained / "config.yaml")
    assert (config.output_dir, config.data.root, config.backbone.width) == (str(trained), str(faces), 4)
    for name in PICTURES:
        with Image.open(trained / "pictures" / f"{name}.png") as picture:
            assert len(picture.getcolors(2**24)) > 20


def test_the_offline_wandb_run_reads_back(faces, tmp_path):
    wandb = pytest.importorskip("wandb")
    run = train(faces, tmp_path, "logger=wandb")
    records = wandb_records(run)
    config = {item.key: json.loads(item.value_json) for record in records for item in record.config.update}
    assert config["margin"]["m3"] == 0.4 and config["choices"]["margin"] == "cosface"
    items = [item for record in records for item in record.history.item]
    logged = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
    expected = metrics(run, "train/") | metrics(run, "val/")
    assert {name: logged[name] for name in expected} == expected
    for name in PICTURES:
        (file,) = logged[f"pictures/{name}.filenames"]
        assert len(list(run.glob(f"wandb/offline-run-*/files/{file}"))) == 1
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    assert wandb.run is None


def test_online_without_an_account_is_refused_before_training(faces, tmp_path, capsys, monkeypatch):
    wandb = pytest.importorskip("wandb")

    def no_account(**_):
        raise wandb.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "login", no_account)
    monkeypatch.delattr(wandb, "init")
    line = ["logger=wandb", "logger.offline=false", f"data.root={faces}", f"output_dir={tmp_path / 'run'}"]
    assert "wandb login" in refusal(capsys, "train", *TINY, *line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("logger", ["csv", "wandb"])
def test_training_needs_no_wandb(logger, faces, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert metrics(train(faces, tmp_path, f"logger={logger}", "trainer.max_steps=1"))["step"] == 1
    assert ("wandb is not installed" in capsys.readouterr().out) == (logger == "wandb")


def test_tensorboard_gets_figures_and_pictures(faces, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(faces, tmp_path, "logger=tensorboard")
    log = events.EventAccumulator(str(run / "tensorboard" / "version_0")).Reload()
    assert log.Scalars("val/accuracy")[-1].value == pytest.approx(metrics(run)["val/accuracy"])
    assert sorted(log.Tags()["images"]) == [f"pictures/{name}" for name in PICTURES]
