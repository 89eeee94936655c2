"""The student's network, its detections, and what it is taught when."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fulgurite import Augment
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.batches import ViewCache
from fulgurite.recipes.wsddn.model.trunk import TinyTrunk
from fulgurite.recipes.wsddn.photos import GroundTruth
from fulgurite.recipes.wsddn.student import training
from fulgurite.recipes.wsddn.student.network import Student
from fulgurite.recipes.wsddn.student.stage import StudentStage

from ..results.records import detections, photo

BOX = [9, 6, 36, 30]


def stage_of(network):
    return StudentStage(network, 32, Augment(size=32, mean=0.0, std=1.0).eval(), 0.5, 100, ViewCache())


def self_training(photos, saved=None):
    stage, settings = (
        stage_of(Student(TinyTrunk(), 3, frozen=False)),
        {"share": 0.75, "rounds": 3, "views": 1},
    )
    return training.SelfTraining(stage, settings, photos, saved)


def test_each_cell_scores_its_own_place_and_measures_its_box_from_there():
    student = Student(TinyTrunk(), 2, frozen=False)
    logits, distances = torch.zeros(1, 2, 5, 5), torch.tensor([1.0, 2, 3, 4]).log().view(1, 4, 1, 1)
    logits[0, 1, 3, 0] = 9
    student.head.forward = lambda _: (logits, distances.expand(1, 4, 5, 5))
    scores, boxes = student(torch.zeros(1, 3, 20, 20))
    (cell, label), *others = scores[0].nonzero().tolist()
    reach = boxes[0, cell] - torch.tensor([0.1, 0.7, 0.1, 0.7])
    assert label == 1 and not others
    torch.testing.assert_close(reach / -reach[0], torch.tensor([-1.0, -2, 3, 4]))


@pytest.mark.parametrize(("first", "frozen"), [(True, False), (False, True), (True, True), (False, False)])
def test_the_student_has_a_backbone_of_its_own_and_float32_outputs(first, frozen):
    trunk = TinyTrunk(frozen=first)
    student = Student(trunk, 3, frozen=frozen)
    with torch.autocast("cpu"):
        logits, boxes = student(torch.randn(2, 3, 12, 12))
    assert (logits.shape, boxes.shape) == ((2, 9, 3), (2, 9, 4))
    assert logits.dtype == boxes.dtype == torch.float32 and (logits.sigmoid() < 0.02).all()
    (logits.sum() + boxes.sum()).backward()
    assert all((weight.grad is None) == frozen for weight in student.backbone.parameters())
    assert all(weight.grad is None and weight.requires_grad != first for weight in trunk.parameters())


def test_boxes_come_in_each_photos_pixels_and_only_one_that_follows_the_mirror_agrees():
    def network(images):
        """Class 0 is the white block. Class 1 always has the same box, which juts out."""
        rows, columns = (images[0, 0] > 0.5).nonzero().T
        white = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / images.shape[3]
        boxes = torch.stack([white, torch.tensor([-0.5, 0.5, 0.25, 1.5])])
        return torch.tensor([[2.0, -99], [-99, 0]]).expand(2, -1, -1), boxes.expand(2, -1, -1)

    network.backbone = SimpleNamespace(stride=4)
    pixels = torch.zeros(2, 3, 32, 32, dtype=torch.uint8)
    pixels[..., 8:24, 4:12] = 255
    wide, tall = stage_of(network).detect_in(pixels, [(40, 80), (160, 8)], compare=True)
    assert wide.boxes.tolist() == [[10, 10, 30, 30], [0, 20, 20, 40]] and wide.labels.tolist() == [0, 1]
    assert tall.boxes.tolist() == [[1, 40, 3, 120], [0, 80, 2, 160]]
    assert wide.agreement == pytest.approx([1, 0]) and wide.scores[1] == 0.5


def test_the_student_has_its_share_in_equal_rounds_and_stays_put_once_it_has_started():
    teaching = self_training([photo([0])])
    assert teaching.place(8, 5, steps_done=13) == 13  # the first stage has gone past its share
    assert teaching.place(0.1, 5, steps_done=0) == 1
    assert teaching.place(8, 5, steps_done=0) == 10
    labelled = {}
    for step in range(10, 40):
        if number := teaching.round_due(step / 5):
            teaching.label({}, number)
            labelled[step] = number
    assert labelled == {10: 1, 20: 2, 30: 3}
    assert teaching.place(80, 10, steps_done=80) == 20 and teaching.round_due(8) is None


def test_saved_boxes_are_taken_for_the_same_photos_and_tags_alone():
    photos = [photo([0]), photo([]), photo([1])]
    teaching = self_training(photos)
    teaching.place(8, 5, 0)
    teaching.label({0: detections((0, 0.9, BOX)), 1: detections(), 2: detections((1, 0.9, BOX))}, 2)
    saved = teaching.state_dict()
    same, other = self_training(photos, saved), self_training(photos[::-1], saved)
    assert same.round_due(2) is None and other.round_due(2) == 1
    assert same.state_dict()["counts"].tolist() == [1, 0, 1]
    assert torch.equal(same.state_dict()["boxes"], saved["boxes"])
    with pytest.raises(UserError, match="Upgrade"):
        training.saved_state({training.ENTRY: saved | {"version": 2}})


def test_a_tagged_photo_teaches_little_background_unless_its_boxes_are_drawn(monkeypatch):
    drawn = GroundTruth(np.float32([[45, 30, 90, 60]]), np.int64([0]), np.array([False]))
    photos = [photo([0, 1]), replace(photo([0]), drawn=drawn), photo([]), photo([1], path=Path("/cut.png"))]
    teaching, seen = self_training(photos), []
    teaching.label(dict.fromkeys((0, 1, 2), detections((0, 0.9, BOX))) | {3: detections((1, 0.9, BOX))}, 1)

    def mosaics(pixels, rows, background, *rest, real=training.mosaics, **options):
        seen.extend([rows, background])
        return real(pixels, rows, background, *rest, **options)

    monkeypatch.setattr(training, "mosaics", mosaics)
    monkeypatch.setattr(StudentStage, "pixels", lambda *_: torch.zeros(4, 3, 32, 32, dtype=torch.uint8))
    batch = SimpleNamespace(indices=range(4), failures={"/cut.png": "it is cut short"})
    assert teaching.step(batch, np.random.default_rng(0), 0.5)["loss"].isfinite()
    rows, background = seen
    assert list(map(len, rows)) == [1, 1, 0, 0] and rows[1].tolist() == [[0.5, 0.5, 1, 1, 0, 1]]
    assert background.tolist() == [[0.5, 0, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1]]  # a tag without a box: none
