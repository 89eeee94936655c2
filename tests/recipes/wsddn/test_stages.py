"""Runs of both stages."""

import re
import shutil
import signal
from typing import ClassVar

import pytest
import torch
from lightning import Callback

from fulgurite.recipes.cli import main
from fulgurite.recipes.wsddn.task import DetectionTask

from ..faults.jobs import assert_same_run, job, resume
from ..running import checkpoint, history, metrics, refusal
from .model.test_trunks import write_dinov2
from .test_recipe import BOTH_STAGES, TINY, _without_sheets, assert_same_weights, train, write_voc  # noqa: F401

# Of 12 steps, 6 are the first stage's and 3 each round's. One validation falls to each stage.
LONGER = (*BOTH_STAGES, "trainer.max_epochs=4", "trainer.check_val_every_n_epoch=2")
FIRST_STAGE = ("backbone.", "detector.")


class Signals(Callback):
    steps: ClassVar[list] = []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 in self.steps:
            signal.raise_signal(signal.SIGTERM)


class SavesEachRank(Callback):
    def on_train_end(self, trainer, task):
        torch.save(task.state_dict(), f"{task.config['output_dir']}-{trainer.global_rank}.pt")


def own(name):
    return f"+callbacks.mine._target_={__name__}.{name}"


def weights(folder, *prefixes):
    return {name: x for name, x in checkpoint(folder)["state_dict"].items() if name.startswith(prefixes)}


def evaluate(run, folder, *overrides):
    line = ["eval", f"checkpoint={run}", f"output_dir={folder}", "logger=csv", "trainer=cpu", *overrides]
    assert main(line) == 0
    return metrics(folder, "val/")


def students_figures(run):
    return {name: value for name, value in metrics(run, "val/").items() if "first_stage" not in name}


def train_with_stops(voc, folder, monkeypatch, steps, *overrides):
    """Gives the student's round at each stop, or None before it has started."""
    monkeypatch.setattr(Signals, "steps", steps)
    line, rounds = [*TINY, *overrides, f"data.root={voc}", f"output_dir={folder}"], []
    for step in steps:
        assert main(["train", *line, own("Signals")]) == 143
        saved = checkpoint(folder)
        assert saved["global_step"] == step
        line = [f"resume={folder}"]
        rounds.append(saved["fulgurite"].get("student", {}).get("round"))
    resume(folder, own("Signals"))
    return rounds


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    return write_voc(tmp_path_factory.mktemp("data") / "VOC é")


@pytest.fixture(scope="module")
def run(voc, tmp_path_factory):
    return train(voc, tmp_path_factory.mktemp("runs") / "run", *LONGER)


@pytest.mark.slow
def test_both_stages_of_the_demo_learn_to_localise(cwd):
    short = ["trainer.max_epochs=6", "student.share=0.5", "student.rounds=1", "test.flip=false"]
    assert main(["train", "recipe=wsddn", "output_dir=demo", "logger=csv", "trainer=cpu", *short]) == 0
    figures = metrics(cwd / "demo")
    assert figures["untrained/map"] < 0.1 and figures["val/first_stage/map"] > 0.5
    assert figures["val/map"] > 0.5 and figures["train_set/corloc"] > 0.5


def test_the_stages_take_turns_and_leave_the_photos_to_correct(run, voc):
    assert list(history(run, "train/tag_loss")) == [1, 2, 3, 4, 5, 6]
    assert list(history(run, "train/box_loss")) == [7, 8, 9, 10, 11, 12]
    assert "train/box_loss" in metrics(run) and "train/tag_loss" not in metrics(run)
    assert metrics(run)["val/first_stage/map"] == history(run, "val/map")[6]
    tagged = {f"{n}.jpg" for n in range(12) if "<object>" in (voc / f"Annotations/{n}.xml").read_text()}
    assert {path.name for path in (run / "review/images").iterdir()} == tagged
    assert set(re.findall(r'name="(\d+\.jpg)"', (run / "review/cvat-boxes.xml").read_text())) == tagged


@pytest.mark.slow
def test_stops_in_the_first_stage_at_the_switch_and_in_the_second_round_change_nothing(
    voc, run, tmp_path, monkeypatch
):
    assert train_with_stops(voc, tmp_path / "run", monkeypatch, [4, 6, 10], *LONGER) == [None, None, 2]
    assert_same_run(tmp_path / "run", run)


@pytest.mark.slow
def test_nor_with_accumulation_and_the_best_is_the_students_whatever_it_scores(voc, tmp_path, monkeypatch):
    def log_report(task, report, real=DetectionTask.log_report):
        report.metrics["proxy_score"] = 1 / task.global_step
        real(task, report)

    monkeypatch.setattr(DetectionTask, "log_report", log_report)
    # An epoch's steps are of 3 batches and of 1, and the student starts after the first of the second epoch.
    settings = (
        *BOTH_STAGES,
        "trainer.max_epochs=3",
        "data.batch_size=3",
        "trainer.accumulate_grad_batches=3",
    )
    whole = train(voc, tmp_path / "whole", *settings)
    assert train_with_stops(voc, tmp_path / "parted", monkeypatch, [3, 5], *settings) == [None, 2]
    assert_same_run(tmp_path / "parted", whole)
    assert list(history(whole, "train/box_loss")) == [4, 5, 6]
    assert list(history(whole, "val/proxy_score")) == [2, 4, 6]
    assert checkpoint(whole, "best")["global_step"] == 4


def test_annotated_boxes_change_no_weight_threshold_or_choice(voc, run, tmp_path, capsys):
    for file in shutil.copytree(voc, tags := tmp_path / "tags").glob("Annotations/*.xml"):
        file.write_text(re.sub("<bndbox>.*?</bndbox>", "", file.read_text()))
    blind = train(tags, tmp_path / "run", *LONGER)
    assert_same_weights(run, blind)
    for folder in (run, blind):
        best = checkpoint(folder, "best")
        assert (best["global_step"], best["fulgurite"]["best"]) == (12, metrics(run)["val/proxy_score"])
    assert history(blind, "val/proxy_score") == history(run, "val/proxy_score")
    names = "tag_accuracy", "tag_f1", "tag_map", "consistency", "proxy_score"
    assert set(students_figures(blind)) == {f"val/{name}" for name in names}
    line = [*TINY, f"data.root={tags}", f"output_dir={tmp_path / 'refused'}", "test.monitor=map"]
    assert "needs validation photos with boxes" in refusal(capsys, "train", *line)


def test_drawn_boxes_change_both_stages_and_map_chooses_if_asked(voc, run, tmp_path):
    name, file = min(path.name for path in (run / "review/images").iterdir()), tmp_path / "boxes.csv"
    label = re.search("<name>(.*?)<", (voc / "Annotations" / name).with_suffix(".xml").read_text())[1]
    file.write_text(f"file,class,x1,y1,x2,y2\n{name},{label},5,9,40,30")
    boxed = train(voc, tmp_path / "run", *LONGER, f"data.boxes={file}", "test.monitor=map")
    for part in ("detector.streams.output", "detector.context.learned", "student.head"):
        assert not any(map(torch.equal, weights(run, part).values(), weights(boxed, part).values()))
    assert not (boxed / "review/images" / name).exists()
    assert checkpoint(boxed, "best")["fulgurite"]["best"] == metrics(boxed)["val/map"]


def test_the_first_stage_labels_again_if_a_resumed_run_has_other_photos(voc, run, tmp_path, capsys):
    (shutil.copytree(voc, tmp_path / "voc") / "ImageSets/Main/train.txt").write_text("0\n1\n4\n5\n6\n7\n8\n9")
    longer = shutil.copytree(run, tmp_path / "run")
    assert main(["train", f"resume={longer}", f"data.root={tmp_path / 'voc'}", "trainer.max_epochs=5"]) == 0
    said = re.findall(r"Round (\d).* which (.*) found in 8 photos", "".join(capsys.readouterr()))
    assert said == [("1", "the first stage"), ("2", "it")]
    torch.testing.assert_close(weights(longer, *FIRST_STAGE), weights(run, *FIRST_STAGE), rtol=0, atol=0)


def test_limits_on_batches_hold_for_the_passes_that_only_measure(voc, tmp_path, capsys):
    limits = ("trainer.limit_train_batches=1", "trainer.limit_val_batches=1")
    first = train(voc, tmp_path / "first", *limits, "trainer.max_epochs=1")
    both = train(voc, tmp_path / "both", *BOTH_STAGES, *limits, "trainer.check_val_every_n_epoch=2")
    said = "".join(capsys.readouterr())
    assert said.count("ends after 1 batches") == said.count("on 4 training photos") == 2
    assert "found in 12 photos" in said
    assert metrics(both)["val/first_stage/proxy_score"] == metrics(first)["val/proxy_score"]


def test_a_run_that_is_over_before_the_student_says_so(voc, run, tmp_path, capsys):
    train(voc, tmp_path / "run", *LONGER, "trainer.max_steps=1")
    assert "ended before its student started" in capsys.readouterr().out
    assert "ended before" not in str(checkpoint(run)["callbacks"]["Tracker"]["lines"])


def test_eval_repeats_either_stages_figures_and_the_student_needs_no_proposals(
    run, tmp_path, monkeypatch, caplog
):
    first = evaluate(run, tmp_path / "first", "test.stage=first")
    for name in ("map", "coco_map", "tag_map", "proxy_score"):
        assert first[f"val/{name}"] == metrics(run)[f"val/first_stage/{name}"]
    monkeypatch.setattr("fulgurite.recipes.wsddn.recipe.proposals_for", None)
    assert evaluate(run, tmp_path / "student", "test.nms=0.9") == students_figures(run) != first
    assert "Ignoring test.nms: only the first stage" in caplog.text


@pytest.mark.slow
def test_two_processes_train_the_first_stage_as_one_and_end_with_the_same_student(voc, tmp_path):
    settings = ["model.dropout=0", "augment=light", "optimizer=sgd"]
    one, two = train(voc, tmp_path / "one", *settings, "trainer.max_epochs=1"), tmp_path / "two"
    line = ["train", *TINY, *BOTH_STAGES, *settings, f"data.root={voc}", f"output_dir={two}"]
    status, output = job([*line, "trainer.devices=2", "data.batch_size=2", own("SavesEachRank")])
    assert status == 0, output
    torch.testing.assert_close(*(weights(each, *FIRST_STAGE) for each in (one, two)), rtol=1e-4, atol=1e-5)
    figures = metrics(one, "val/")
    assert {name: history(two, name)[3] for name in figures} == pytest.approx(figures, abs=1e-4)
    torch.testing.assert_close(*(torch.load(f"{two}-{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
    assert list(history(two, "train/box_loss")) == [4, 5, 6] and (two / "review/images").is_dir()


@pytest.mark.slow
def test_dinov2_is_cached_without_a_change_and_outlives_its_folder(voc, tmp_path):
    folder, cached = write_dinov2(tmp_path / "dino"), tmp_path / "cached"
    line = [setting for setting in TINY if not setting.startswith("backbone")]
    line += ["trainer.max_epochs=3", "student.share=0.34", "trainer.check_val_every_n_epoch=3"]
    for name, room in (("cached", 1), ("afresh", 0)):
        more = [f"backbone.name={folder}", f"data.cache_gib={room}", f"output_dir={tmp_path / name}"]
        assert main(["train", *line, f"data.root={voc}", *more]) == 0
    assert_same_weights(cached, tmp_path / "afresh")
    assert checkpoint(cached)["state_dict"]["detector.context.learned.foreground.weight"].any()
    shutil.rmtree(folder)
    assert evaluate(cached, tmp_path / "eval") == students_figures(cached)
