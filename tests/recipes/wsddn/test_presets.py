"""``voc07_vgg16`` trains as OICR's Caffe model does, here on a tiny network."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.ops import box_iou

from fulgurite.recipes.cli import main
from fulgurite.recipes.config.planning import plan
from fulgurite.recipes.wsddn.model.detector import Detector
from fulgurite.recipes.wsddn.model.trunk import TinyTrunk
from fulgurite.recipes.wsddn.photos import GroundTruth, Photo

from ..running import checkpoint, history
from .model.samples import CHANNELS, CLASSES, random_boxes, regions_of, tags_of
from .test_recipe import _without_sheets, assert_same_weights, write_voc  # noqa: F401

NETWORK = ("preset=voc07_vgg16", "backbone=tiny", "model.hidden=9", "model.pool_size=2")
SMALL = (
    *("data.train_split=train", "data.val_split=val", "data.scales=[24]", "data.num_workers=0"),
    *(
        "data.max_proposals=40",
        "trainer=cpu",
        "logger=csv",
        "trainer.log_every_n_steps=1",
        "schedule=constant",
    ),
)
AS_RELEASED = {
    "solver.tag_loss": "sum",
    "solver.refinement_lr_factor": 1.0,
    "solver.bias_lr_factor": 1.0,
    "solver.bias_decay": True,
    "data.difficult_tags": True,
}


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    """Every ball is difficult."""
    root = write_voc(tmp_path_factory.mktemp("data") / "VOC")
    for file in root.glob("Annotations/*.xml"):
        file.write_text(file.read_text().replace("ball</name>", "ball</name><difficult>1</difficult>"))
    return root


def train(voc, folder, steps, *overrides):
    settings = [*NETWORK, *SMALL, f"data.root={voc}", f"output_dir={folder}", f"trainer.max_steps={steps}"]
    assert main(["train", *settings, *overrides]) == 0
    return folder


def test_the_losses_are_oicrs():
    config = plan("train", [*NETWORK, "model.dropout=0"]).config
    model = Detector(config, TinyTrunk(channels=CHANNELS), CLASSES)
    torch.nn.init.normal_(model.streams.output.streams.weight)
    torch.nn.init.normal_(model.streams.output.refinement.weight)
    features, boxes = list(torch.randn(2, CHANNELS, 9, 11)), [random_boxes(40), random_boxes(31)]
    classes, expected = [[1, 3], [4]], torch.zeros(2)
    for x, own, present in zip(features, boxes, classes, strict=True):
        outputs = model.streams([x], regions_of([own]))
        scores = outputs.scores[0]
        expected[0] += F.binary_cross_entropy(scores.sum(0), tags_of([present]).labels[0])
        for logits in outputs.logits[0]:
            best, picks = scores[:, present].max(0)
            overlap, nearest = box_iou(own, own[picks]).max(1)
            labels = torch.tensor(present)[nearest].where(overlap >= 0.5, CLASSES)
            expected[1] += (best[nearest] * F.cross_entropy(logits, labels, reduction="none")).mean()
            scores = logits.softmax(1)
    metrics = model(features, regions_of(boxes), tags_of(classes))
    assert_close(metrics["tag_loss"], expected[0] / 2)
    assert_close(metrics["loss"], expected.sum() / 2)


def test_each_layer_has_oicrs_rate_and_decay_and_a_run_resumes(voc, tmp_path):
    whole, part = train(voc, tmp_path / "whole", 3), train(voc, tmp_path / "part", 2)
    before, after = checkpoint(part)["state_dict"], checkpoint(whole)["state_dict"]
    (optimizer,) = checkpoint(whole)["optimizer_states"]
    names = [name for name in before if name.endswith((".weight", ".bias"))]
    names.sort(key=lambda name: ("refinement" in name, "backbone" in name))
    groups = [group for group in optimizer["param_groups"] for _ in group["params"]]
    for number, (name, group) in enumerate(zip(names, groups, strict=True)):
        is_bias = name.endswith("bias")
        rate = 1e-3 * (10 if "refinement" in name else 1) * (2 if is_bias else 1)
        assert (group["lr"], group["weight_decay"]) == pytest.approx((rate, 0 if is_bias else 5e-4))
        step = rate * optimizer["state"][number]["momentum_buffer"]
        assert_close(after[name], before[name] - step, rtol=1e-6, atol=1e-9)
    assert main(["train", f"resume={part}", "trainer.max_steps=3"]) == 0
    assert_same_weights(part, whole)


def test_a_checkpoint_without_these_keys_resumes_as_it_trained(voc, tmp_path):
    settings = [f"{key}={value}" for key, value in AS_RELEASED.items()]
    whole, part = train(voc, tmp_path / "whole", 4, *settings), train(voc, tmp_path / "part", 2, *settings)
    content = checkpoint(part)
    for key in AS_RELEASED:
        del content["fulgurite"]["settings"]["values"][key]
    torch.save(content, part / "checkpoints/last.ckpt")
    assert main(["train", f"resume={part}", "trainer.max_steps=4"]) == 0
    assert_same_weights(part, whole)

    tagged = train(voc, tmp_path / "tagged", 4, *settings[:-1])
    assert history(tagged, "train/tag_loss") != history(whole, "train/tag_loss")


@pytest.mark.parametrize("preset", ["voc07_fast", "wsddn_demo"])
def test_the_other_presets_take_none_of_it(preset):
    values = plan("train", [f"preset={preset}"]).saved()["values"]
    assert {key: values[key] for key in AS_RELEASED} == AS_RELEASED


def test_only_a_class_that_is_all_difficult_loses_its_tag():
    truth = GroundTruth(
        np.zeros((4, 4), np.float32), np.array([0, 1, 1, 2]), np.array([True, True, False, False])
    )
    photo = Photo(Path("a.jpg"), "a.jpg", "a", (9, 9), (0, 1, 2, 3), truth)  # 3 has no box
    assert photo.without_difficult_tags().tags == (1, 2, 3)
