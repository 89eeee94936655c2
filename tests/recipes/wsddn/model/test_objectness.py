import torch
import torch.nn.functional as F

from fulgurite.recipes.wsddn.model import objectness as module
from fulgurite.recipes.wsddn.model.objectness import objectness

from .samples import random_boxes

LEFT, RIGHT = [0.1, 0.2, 0.3, 0.7], [0.5, 0.3, 0.9, 0.6]


def painted(*classes):
    """A map for each list of boxes, 1 within them."""
    maps = torch.zeros(1, len(classes), 20, 20)
    for plane, boxes in zip(maps[0], classes, strict=True):
        for x1, y1, x2, y2 in (torch.tensor(boxes) * 20).round().long():
            plane[y1:y2, x1:x2] = 1
    return maps


def score(maps, *boxes):
    return objectness(maps, torch.tensor([boxes]), torch.ones(maps.shape[:2], dtype=torch.bool))[0]


def test_a_whole_object_beats_a_part_a_group_a_loose_box_and_the_backdrop():
    part, group, loose = [0.1, 0.2, 0.3, 0.45], [0.1, 0.2, 0.9, 0.7], [0.05, 0.1, 0.4, 0.8]
    scores = score(painted([LEFT, RIGHT]), LEFT, RIGHT, part, group, loose, [0.2, 0.8, 0.7, 0.9])[:, 0]
    torch.testing.assert_close(scores[:2], torch.ones(2))
    assert (scores[2:5] < 0.85).all() and 0 < scores[5] < scores[2:5].min()


def test_an_object_goes_to_the_class_whose_map_is_densest_on_it():
    maps = painted([LEFT], [RIGHT]) + 0.5 * painted([RIGHT], [LEFT])
    together, alone = score(maps, LEFT, RIGHT)[:, 0], score(maps[:, :1], LEFT, RIGHT)[:, 0]
    assert together[0] == alone[0] and together[1] < 0.9 * alone[1]


def test_each_side_on_the_border_costs_alike():
    boxes = [0.1, 0.2, 0.3, 0.7], [0, 0.2, 0.3, 0.7], [0.1, 0.2, 1, 1]
    none, one, two = (score(painted([box]), box).item() for box in boxes)
    assert one < none and abs(two - one**2) < 1e-5


def test_integrals_equal_sums_over_finer_pixels():
    maps, corners = torch.rand(2, 3, 7, 7), (random_boxes(2, 9) * 70).round()
    pixels = F.interpolate(maps, 70)
    wanted = [
        torch.stack([own[:, y1:y2, x1:x2].sum((1, 2)) for x1, y1, x2, y2 in boxes]) / 70**2
        for own, boxes in zip(pixels, corners.long(), strict=True)
    ]
    torch.testing.assert_close(module._integral(maps, corners / 70), torch.stack(wanted))


def test_padding_other_images_and_autocast_change_nothing():
    maps, boxes = torch.rand(2, 3, 80, 80), random_boxes(2, 9)
    maps[0, 2] = 1
    present = torch.tensor([[True, True, False], [True, True, True]])
    with torch.autocast("cpu"):
        together = objectness(maps, boxes, present)
    alone = objectness(maps[:1, :2], boxes[:1, :5], present[:1, :2])
    torch.testing.assert_close(together[:1, :5, :2], alone)
    assert ((together > 0) & (together <= 1)).all()
