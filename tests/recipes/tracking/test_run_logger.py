import csv
import json
import math
import sys

import pytest
from omegaconf import OmegaConf
from PIL import Image

from fulgurite.recipes.tracking.overlays import Box, Overlay
from fulgurite.recipes.tracking.report import Report

from ..running import TINY, history, metrics, refusal, train, wandb_records

PICTURES = ["augmented", "roc", "scores"]


def test_the_folder_has_everything_whatever_the_logger(trained, faces):
    logged_metrics = metrics(trained)
    assert all(type(value) in (int, float) and math.isfinite(value) for value in logged_metrics.values())
    for name in ("train/loss", "train/accuracy", "train/images_per_second", "val/accuracy", "val/threshold"):
        assert history(trained, name)[10] == logged_metrics[name]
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


@pytest.mark.parametrize("project", ["team/faces", "'a#1'", "a" * 129])
def test_a_project_that_wandb_refuses_is_named_before_the_data_is_read(project, cwd, capsys):
    pytest.importorskip("wandb")
    line = ["logger=wandb", f"logger.project={project}", "data.root=missing"]
    assert refusal(capsys, "train", *TINY, *line).startswith("logger.project: ")
    assert not list(cwd.iterdir())


@pytest.mark.parametrize("logger", ["csv", "wandb"])
def test_training_needs_no_wandb(logger, faces, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert metrics(train(faces, tmp_path, f"logger={logger}", "trainer.max_steps=1"))["step"] == 1
    assert ("wandb is not installed" in capsys.readouterr().out) == (logger == "wandb")


def test_tensorboard_gets_logged_metrics_and_pictures(faces, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(faces, tmp_path, "logger=tensorboard")
    log = events.EventAccumulator(str(run / "tensorboard" / "version_0")).Reload()
    assert log.Scalars("val/accuracy")[-1].value == pytest.approx(metrics(run)["val/accuracy"])
    assert sorted(log.Tags()["images"]) == [f"pictures/{name}" for name in PICTURES]


@pytest.mark.parametrize("logger", ["csv", "wandb"])
def test_tables_and_boxes_reach_the_folder_and_wandb(logger, faces, tmp_path, monkeypatch):
    if logger == "wandb":
        pytest.importorskip("wandb")
    rows = [{"class": '=SUM(1,2) "é"', "AP": -0.25}, {"class": "\t@a", "AP": None}]
    overlay = Overlay(
        Image.new("RGB", (9, 7)), "a.jpg", {"found": [Box([1, 2, 5, 6], 3, "cat", 0.5)], "none": []}
    )

    def report(task):
        task.log_report(
            Report({"accuracy": 1}, tables={"classes": rows}, overlays={"seen": lambda: [overlay]})
        )

    monkeypatch.setattr("fulgurite.recipes.face.task.FaceTask.on_validation_epoch_end", report)
    run = train(faces, tmp_path, f"logger={logger}", "trainer.max_steps=1")
    with (run / "tables" / "classes.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["class", "AP"], ['\'=SUM(1,2) "é"', "-0.25"], ["'\t@a", ""]]
    if logger == "wandb":
        (table,) = run.glob("wandb/offline-run-*/files/media/table/tables/classes*.json")
        assert json.loads(table.read_bytes())["data"] == [list(row.values()) for row in rows]
        (boxes,) = run.glob("wandb/offline-run-*/files/media/metadata/boxes2D/boxes/seen*.json")
        (box,) = json.loads(boxes.read_bytes())["box_data"]
        assert box["position"] == {"minX": 1, "minY": 2, "maxX": 5, "maxY": 6}
        assert (box["class_id"], box["box_caption"], box["domain"]) == (3, "cat 0.50", "pixel")
        staged = [
            entry.local_path for record in wandb_records(run) for entry in record.artifact.manifest.contents
        ]
        assert staged and all(path.startswith(str(run)) for path in staged)
