"""The learned map's loss, with the foreground prior and with drawn boxes."""

import pytest
import torch
import torch.nn.functional as F

from fulgurite.recipes.wsddn.model.class_maps import LearnedMap
from fulgurite.recipes.wsddn.model.foreground import Foreground

from .samples import CLASSES, regions_of, tags_of

OBJECT, BACKDROP = torch.eye(4)[0], 2 * torch.eye(4)[1]


def scenes(count=6):
    """Features ``[4, 10, 20]`` of an object on one backdrop, attention to a part of it, and its mask."""
    for place in range(count):
        mask, attention = torch.zeros(10, 20, dtype=torch.bool), torch.rand(10, 20) / 10
        mask[place : place + 4, 2 * place : 2 * place + 8] = True
        attention[place : place + 2, 2 * place : 2 * place + 8] = 1
        features = torch.where(mask[..., None], OBJECT, BACKDROP) + torch.randn(10, 20, 4) / 20
        yield features.permute(2, 0, 1), attention, mask


def test_the_foreground_is_the_whole_of_an_object_whose_part_is_attended_to():
    *known, (features, _, mask) = scenes()
    foreground = Foreground(4, 2)
    foreground.fit(each[:2] for each in known)
    assert torch.equal(foreground(features) > 0, mask.expand(2, -1, -1))


def test_a_class_with_drawn_boxes_takes_its_foreground_from_them():
    (features, attention, _), (other, _, mask) = scenes(2)
    foreground = Foreground(4, 3)
    foreground.fit([(features, attention)])
    boxes = torch.tensor([[0, 0.4, 1, 1], [0.4, 0, 1, 0.4], [0, 0, 1, 1]])  # the backdrop in two, and all
    foreground.fit_drawn([(features, boxes, torch.tensor([1, 1, 2]))])
    assert torch.equal(foreground(other) > 0, torch.stack([mask, ~mask, mask]))


@pytest.mark.parametrize("photos", [[], [(torch.ones(4, 1, 1), torch.ones(1, 1))]])
def test_without_photos_or_contrast_the_foreground_says_nothing(photos):
    foreground = Foreground(4, 2)
    foreground.fit(photos)
    assert not foreground(torch.randn(4, 3, 5)).any()


@pytest.mark.parametrize("has_prior", [False, True])
def test_a_class_in_every_photo_on_one_backdrop_is_located_by_the_prior_alone(has_prior):
    features, attention, masks = zip(*scenes(), strict=True)
    learned = LearnedMap(4, CLASSES, 0.03, 0.4, 0.0, has_prior)
    if has_prior:
        learned.foreground.fit(zip(features, attention, strict=True))
    with torch.no_grad():
        learned.linear.weight[2] = BACKDROP / 20  # the tags are as true of it
    regions, tags = regions_of([torch.zeros(1, 4)] * 6), tags_of([(2,)] * 6)
    optimizer = torch.optim.SGD(learned.parameters(), 0.5)
    for _ in range(20):
        optimizer.zero_grad()
        learned.loss(learned(features), features, regions, tags).backward()
        optimizer.step()
    maps, masks = learned.maps(learned(features), features, tags, 20)[:, 0, ::2], torch.stack(masks)
    assert (maps[masks].mean() > 2 * maps[~masks].mean()) == has_prior


def test_every_drawn_box_says_yes_and_the_highest_cells_outside_them_no():
    corners = torch.tensor([[place, 4 + place % 3, place + 5, 14] for place in range(20)])  # they overlap
    inside = torch.zeros(40, 40, dtype=torch.bool)
    for x1, y1, x2, y2 in corners:
        inside[y1:y2, x1:x2] = True
    boxes = torch.cat(
        [(corners + torch.tensor([1, 1, -1, -1]) * 1e-4) / 40, torch.tensor([[0.5, 0.5, 1, 1]])]
    )
    plain = regions_of([boxes, boxes])
    regions, tags = plain._replace(drawn=torch.tensor([[3] * 20, [-1] * 20])), tags_of([(1, 3), (3,)])
    learned, logits = LearnedMap(4, CLASSES, 0.01, 0.25, 0.0), torch.randn(2, CLASSES, 1600)

    own, inside = logits[0, 3], inside.flatten()
    by_boxes = F.softplus(-own[inside]).mean() + F.softplus(own[~inside]).topk(16).values.mean()
    by_tag = F.softplus(-own.topk(16).values.mean()) + F.softplus(own.sort().values[:400].mean())
    change = learned.loss(logits, (), regions, tags) - learned.loss(logits, (), plain, tags)
    torch.testing.assert_close(change, (by_boxes - by_tag) / 2, rtol=0, atol=1e-4)
