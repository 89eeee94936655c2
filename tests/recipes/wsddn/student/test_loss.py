import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from fulgurite.recipes.wsddn.student.loss import student_losses
from fulgurite.recipes.wsddn.student.mosaic import Targets
from fulgurite.recipes.wsddn.student.network import cell_centres

from ..model.samples import random_boxes

SIDE = 8
TILES = torch.tensor([[-1, -1, 0.5, 0.25], [0.5, -1, 2, 0.25], [-1, 0.25, 0.5, 2], [0.5, 0.25, 2, 2]])


def targets_of(rows, background=None):
    """One mosaic, from ``(box, label, is an object)`` rows."""
    parts = [*map(torch.tensor, zip(*rows, strict=True)), TILES]
    return Targets(*(x[None] for x in [*parts, torch.ones(4, 2) if background is None else background]))


def pushes(targets):
    """Whether each score is pushed up (1), down (−1) or not at all: ``[class, y, x]``."""
    logits = torch.full((1, SIDE**2, 2), -4.0, requires_grad=True)
    student_losses(logits, random_boxes(1, SIDE**2), targets)["loss"].backward()
    return -logits.grad[0].T.view(2, SIDE, SIDE).sign()


def slow_losses(logits, boxes, rows, background):
    """One mosaic, cell by cell."""

    def holds(box, x, y):
        return box[0] <= x < box[2] and box[1] <= y < box[3]

    def is_central(box, cell):
        halves = [max((box[axis + 2] - box[axis]) / 2, 1 / SIDE) for axis in (0, 1)]
        return all(abs(cell[axis] - (box[axis] + box[axis + 2]) / 2) < 0.6 * halves[axis] for axis in (0, 1))

    cells = [((x + 0.5) / SIDE, (y + 0.5) / SIDE) for y in range(SIDE) for x in range(SIDE)]
    objects = [row for row in rows if row[2]]
    objects.sort(key=lambda row: (row[0][2] - row[0][0]) * (row[0][3] - row[0][1]))
    owners = [next((row for row in objects if is_central(row[0], cell)), None) for cell in cells]
    weights = torch.tensor([owners.count(row) ** -0.5 if row else 0 for row in owners])
    count = (weights > 0).sum()
    weights *= count / weights.sum()
    class_loss = box_loss = 0
    for cell, owner, weight, scores, box in zip(cells, owners, weights, logits, boxes, strict=True):
        for label, logit in enumerate(scores):
            around = [is_object for own, kind, is_object in rows if kind == label and holds(own, *cell)]
            tile = next(place for place, tile in enumerate(TILES) if holds(tile, *cell))
            wanted, factor = torch.zeros(()), any(around) if around else background[tile, label]
            if owner and owner[1] == label:
                wanted, factor = box_iou(box[None], torch.tensor([owner[0]]))[0, 0].clamp_min(0.1), weight
                box_loss += 2 * weight * generalized_box_iou_loss(box, torch.tensor(owner[0]))
            error = F.binary_cross_entropy_with_logits(logit, wanted)
            class_loss += factor * error * (logit.sigmoid() - wanted) ** 2
    return {"class_loss": class_loss / count, "box_loss": box_loss / count}


@pytest.mark.parametrize("seed", range(3))
def test_losses_equal_a_loop_over_the_cells(seed):
    torch.manual_seed(seed)
    rows = [(box, place % 2, place < 4) for place, box in enumerate(random_boxes(6).tolist())]
    logits, boxes, background = torch.randn(SIDE**2, 2), random_boxes(SIDE**2), torch.rand(4, 2)
    padded = targets_of([*rows, ([0.0] * 4, 0, False)], background)
    wanted = slow_losses(logits, boxes, rows, background)
    got = student_losses(logits[None], boxes[None], padded)
    torch.testing.assert_close(got, wanted | {"loss": sum(wanted.values())}, rtol=1e-4, atol=1e-5)


def test_what_may_be_an_object_is_not_taught_as_its_classs_background():
    wanted = -torch.ones(2, SIDE, SIDE)
    wanted[1, 4:, 2:] = 0  # may be one
    wanted[1, 4:6, 2:6] = -1  # but this is one,
    wanted[1, 4:6, 3:5] = 1  # which its centre alone predicts
    rows = [([0.25, 0.5, 1, 1], 1, False), ([0.25, 0.5, 0.75, 0.75], 1, True)]
    assert torch.equal(pushes(targets_of(rows)), wanted)


def test_an_object_smaller_than_a_cell_has_a_cell_wherever_it_lies():
    for corner in torch.rand(20, 2) * 0.99:
        targets = targets_of([(torch.cat([corner, corner + 0.01]).tolist(), 0, True)])
        cells = cell_centres(SIDE, "cpu")[pushes(targets)[0].flatten() > 0]
        assert len(cells) and (cells - corner).abs().max() < 1 / SIDE
