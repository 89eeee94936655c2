"""Runs of the first stage alone. test_stages.py has those with a student."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.wsddn.synthetic import draw_scene, sliding_windows

from ..running import checkpoint, history, metrics, refusal, wandb_records

NAMES = ("ball", "crate", "tent")
TINY = (
    *("recipe=wsddn", "backbone=tiny", "backbone.channels=5", "model.hidden=9", "model.pool_size=2"),
    *("data.scales=[24,32]", "data.batch_size=4", "data.num_workers=0", "data.max_proposals=40"),
    *("cscm.start_batch=1", "cscm.map_size=16", "refinement.start_batch=2", "test.scales=[24]"),
    *("trainer=cpu", "trainer.max_epochs=2", "trainer.log_every_n_steps=1", "logger=csv"),
    *("optimizer.lr=0.01", "student.share=0"),
)
BOTH_STAGES = ("student.share=0.5", "student.rounds=2")


def write_voc(root):
    """12 scenes to train on and 5 to validate on. One has no proposals, and one has three."""
    rng, proposals = np.random.default_rng(3), {}
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for number in range(17):
        size = ((64, 80), (80, 64))[number % 2]
        image, truth = draw_scene(size, rng)
        image.save(root / f"JPEGImages/{number}.jpg")
        objects = "".join(
            f"<object><name>{NAMES[label]}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for label, (x1, y1, x2, y2) in zip(truth.labels, truth.boxes, strict=True)
        )
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{objects}</annotation>")
        boxes = (sliding_windows(size).round() - (0, 0, 1, 1)).astype(np.uint16)
        proposals[str(number)] = boxes[: {2: 0, 3: 3}.get(number)]
    for split, numbers in (("train", range(12)), ("val", range(12, 17))):
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(map(str, numbers)))
    np.savez(root / "proposals.npz", **proposals)
    return root


def train(root, folder, *overrides):
    assert main(["train", *TINY, f"data.root={root}", f"output_dir={folder}", *overrides]) == 0
    return folder


def assert_same_weights(one, other, **tolerance):
    first, second = (checkpoint(folder)["state_dict"] for folder in (one, other))
    torch.testing.assert_close(first, second, **(tolerance or {"rtol": 0, "atol": 0}))


@pytest.fixture(autouse=True)
def _without_sheets(monkeypatch):
    """They take most of a tiny run's time. The ``run`` is made first, and has real ones."""
    for module in ("results.visualize", "results.drawing"):
        monkeypatch.setattr(
            f"fulgurite.recipes.wsddn.{module}.captioned_sheet", lambda *_, **__: Image.new("RGB", (1, 1))
        )


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    return write_voc(tmp_path_factory.mktemp("data") / "VOC é")


@pytest.fixture(scope="module")
def run(voc, tmp_path_factory):
    return train(voc, tmp_path_factory.mktemp("runs") / "run")


def test_a_run_leaves_its_figures_pictures_and_table(run):
    assert {
        "val/map",
        "val/coco_map",
        "train_set/corloc",
        "train/cscm_foreground",
        "train/cscm_invalid",
        "train/cscm_all_ones",
    } < set(metrics(run))
    assert (
        len(history(run, "train/loss")) == 6 and np.isfinite(list(history(run, "train/loss").values())).all()
    )
    assert {path.stem for path in (run / "pictures").iterdir()} == {
        "augmented",
        "class_maps",
        "cscm_weights",
        "detections",
    }
    with (run / "tables" / "classes.csv").open(encoding="utf-8-sig") as file:
        assert tuple(row["class"] for row in csv.DictReader(file)) == NAMES


@pytest.mark.slow
def test_wandb_gets_them_too(voc, cwd):
    pytest.importorskip("wandb")
    line = [setting for setting in TINY if setting != "logger=csv"]
    assert main(["train", *line, f"data.root={voc}", "output_dir=run", "trainer.max_epochs=1"]) == 0
    keys = {
        item.key or item.nested_key[0]
        for record in wandb_records(cwd / "run")
        for item in record.history.item
    }
    assert {
        "pictures/class_maps",
        "pictures/cscm_weights",
        "tables/classes",
        "train/cscm_all_ones",
        "val/map",
    } < keys


@pytest.mark.slow
def test_a_run_stopped_in_mid_epoch_resumes_to_the_same_weights(voc, tmp_path):
    settings = ("schedule=constant", "augment=moderate", "cscm=gradient")
    train(voc, tmp_path / "whole", *settings)
    train(voc, tmp_path / "parted", *settings, "trainer.max_steps=4")
    assert main(["train", f"resume={tmp_path / 'parted'}", "trainer.max_steps=-1"]) == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "parted")


def test_moments_are_saved_with_the_trunks_and_the_maps_last(run):
    saved = checkpoint(run)
    (optimizer,), weights = saved["optimizer_states"], saved["state_dict"]
    _, trunk, _ = optimizer["param_groups"]
    first_filter = next(weight for name, weight in weights.items() if name.startswith("backbone."))
    assert optimizer["state"][trunk["params"][0]]["exp_avg"].shape == first_filter.shape


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["cscm.source=gradient", "augment=strong"])
def test_steps_that_need_pixels_get_them_though_features_are_kept(setting, voc, tmp_path):
    kept = [
        "backbone.frozen=true",
        "data.scales=[24]",
        "data.train_split=train",
        "data.val_split=train",
        "cscm.start_batch=3",
    ]
    assert "train/cscm_foreground" in metrics(train(voc, tmp_path / "run", setting, *kept))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "is_noted", "words"),
    [(4, True, "cross-validated"), (5, True, "the checkpoint's"), (5, False, "cross-validated")],
)
def test_eval_judges_no_photo_by_thresholds_chosen_on_it(changed, is_noted, words, run, voc, cwd, capsys):
    shutil.copytree(voc, "copy")
    for file in (f"copy/JPEGImages/{number}.jpg" for number in range(12, 12 + changed)):
        Image.open(file).rotate(180).save(file)
    content = checkpoint(run)
    if not is_noted:
        del content["fulgurite"]["thresholds_chosen_on"]
    torch.save(content, "a.ckpt")
    assert main(["eval", "checkpoint=a.ckpt", "data.root=copy", "trainer=cpu", "logger=csv"]) == 0
    assert f"at {words} thresholds" in capsys.readouterr().out


@pytest.mark.slow
def test_one_class_learns_from_empty_photos(tmp_path):
    rng, proposals = np.random.default_rng(0), {}
    for number in range(40):
        pixels = rng.integers(0, 99, (24, 32, 3), np.uint8)
        name = ("fox", "Empty")[number % 2]
        pixels[4:16, 8:20, 0] += np.uint8(150 * (name == "fox"))
        (tmp_path / "traps" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "traps" / name / f"{number}.png")
        proposals[f"{name}/{number}.png"] = np.array([[8, 4, 19, 15], [0, 0, 31, 23], [20, 12, 31, 23]])
    np.savez(tmp_path / "boxes.npz", **proposals)
    run = train(
        tmp_path / "traps",
        tmp_path / "run",
        f"data.proposals={tmp_path / 'boxes.npz'}",
        "trainer.max_epochs=4",
    )
    assert checkpoint(run)["fulgurite"]["class_names"] == ["fox"]
    assert metrics(run)["val/tag_accuracy"] == 1


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("backbone=small", "needs feature maps"),
        ("trainer.precision=bf16-true", "bf16-mixed"),
        ("data.scales=[]", "data.scales"),
        ("test.scales=[0]", "test.scales"),
        ("test.nms=3", "at most 1"),
        ("model.pooling=mean", "one of align, max"),
        ("cscm.map_size=1", "map_size"),
        ("refinement.floor=2", "floor"),
        ("augment.size=9", "data.scales"),
    ],
)
def test_mistakes_are_named(setting, words, voc, cwd, capsys):
    line = [each for each in TINY if not (setting.startswith("backbone") and each.startswith("backbone"))]
    assert words in refusal(capsys, "train", *line, f"data.root={voc}", setting)
    assert not list(cwd.iterdir())


def test_the_detectors_settings_are_refused_elsewhere(cwd, capsys):
    assert "for recipe=wsddn" in refusal(capsys, "train", "recipe=classify", "backbone=tiny")
    assert "whole number" in refusal(capsys, "train", "recipe=face", "trainer.max_epochs=auto")
