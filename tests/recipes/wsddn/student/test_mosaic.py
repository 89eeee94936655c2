import numpy as np
import pytest
import torch

from fulgurite import Augment
from fulgurite.recipes.wsddn.student import mosaic
from fulgurite.recipes.wsddn.student.loss import student_losses
from fulgurite.recipes.wsddn.student.network import cell_centres

SIDE, OUT = 40, 48
BOXES = np.array([[2, 6, 16, 34], [20, 2, 38, 14], [4, 22, 30, 36]])
ROWS = [np.float32([[*box / SIDE, label, label < 2]]) for label, box in enumerate(BOXES)]


@pytest.fixture(autouse=True)
def _without_colour_changes(monkeypatch):
    for name in ("_GAIN", "_OFFSET", "_TINT"):
        monkeypatch.setattr(mosaic, name, 0)


def mosaics(rows=ROWS, flip=0.5):
    """Photo n has only channel n: 1 in its box, of class n, and 0.4 around it."""
    pixels = torch.zeros(3, 3, SIDE, SIDE, dtype=torch.uint8)
    for label, (x1, y1, x2, y2) in enumerate(BOXES):
        pixels[label, label], pixels[label, label, y1:y2, x1:x2] = 102, 255
    augment, rng = Augment(size=OUT, mean=0.0, std=1.0).eval(), np.random.default_rng(0)
    return mosaic.mosaics(pixels, rows, np.eye(3), augment, rng, views=4, flip=flip)


def covered(boxes, margin):
    """The pixels in any of the boxes, grown by ``margin`` pixels."""
    cells, margin = cell_centres(OUT, "cpu")[:, None], margin / OUT
    return ((cells > boxes[:, :2] - margin) & (cells < boxes[:, 2:] + margin)).all(2).any(1).view(OUT, OUT)


def test_boxes_and_tiles_follow_the_pixels_through_mirrors_and_windows():
    images, targets = mosaics()
    assert images.shape == (12, 3, OUT, OUT)
    for number, (image, boxes, labels, _, tiles, background) in enumerate(zip(images, *targets, strict=True)):
        assert (image[number % 3] > 0.2).any()
        for label, plane in enumerate(image):
            own = boxes[(labels == label) & (boxes[:, 2:] > boxes[:, :2]).all(1)]
            for shown, places in ((plane > 0.7, own), (plane > 0.2, tiles[background[:, label] == 1])):
                assert shown[covered(places, -1)].all() and not shown[~covered(places, 1)].any()


def test_only_mirrors_move_a_box_within_its_photo_and_a_sliver_is_no_object():
    seen = set()
    for flip in (0, 1):
        for boxes, labels, is_object, tiles, background in zip(*mosaics(flip=flip)[1], strict=True):
            wanted = []
            for tile, label in zip(tiles, background.argmax(1).tolist(), strict=True):
                x1, y1, x2, y2 = ROWS[label][0, :4].tolist()
                box = torch.tensor([1 - x2, y1, 1 - x1, y2] if flip else [x1, y1, x2, y2]).view(2, 2)
                box = tile[:2] + box * (tile[2:] - tile[:2])
                if visible := (box.clamp(0, 1).diff(dim=0).prod() / box.diff(dim=0).prod()).item():
                    wanted.append([*box.clamp(0, 1).flatten(), label, label < 2 and visible >= 0.3])
                    seen.add((label < 2, visible >= 0.3))
            rows = torch.column_stack([boxes, labels, is_object])
            torch.testing.assert_close(rows[: len(wanted)], torch.tensor(wanted).view(-1, 6))
            assert not rows[len(wanted) :].any()
    assert len(seen) == 4


def test_mosaics_without_any_box_teach_background_alone():
    logits = torch.randn(12, 25, 3, requires_grad=True)
    boxes = (cell_centres(5, "cpu").repeat(12, 1, 2) + torch.tensor([-0.1, -0.1, 0.1, 0.1])).requires_grad_()
    losses = student_losses(logits, boxes, mosaics([rows[:0] for rows in ROWS])[1])
    losses["loss"].backward()
    assert losses["loss"].isfinite() and losses["box_loss"] == 0 and not boxes.grad.any()
    assert (logits.grad >= 0).all() and logits.grad.any()
