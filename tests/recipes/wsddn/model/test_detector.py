import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import roi_pool

from fulgurite.functional import cscm_weights
from fulgurite.recipes.wsddn.model.class_maps import gradient_maps
from fulgurite.recipes.wsddn.model.cscm import CSCMOutput
from fulgurite.recipes.wsddn.model.regions import Regions, decode_boxes, encode_boxes, mirrored
from fulgurite.recipes.wsddn.model.trunk import TinyTrunk

from .samples import CHANNELS, CLASSES, detector, random_boxes, regions_of, tags_of

SHAPES, COUNTS, TAGS = [(7, 12), (9, 5), (4, 4)], [37, 21, 1], [(0, 3), (4,), ()]


def sample(device="cpu"):
    features = [torch.randn(CHANNELS, *shape).to(device) for shape in SHAPES]
    return features, [random_boxes(count).to(device) for count in COUNTS]


def test_scores_are_the_two_softmaxes_of_each_images_own_boxes():
    streams, (features, boxes) = detector(pooling="max").streams, sample()
    scores = streams(features, regions_of(boxes)).scores
    for x, own, got in zip(features, boxes, scores, strict=True):
        cells = own * torch.tensor([x.shape[2], x.shape[1]] * 2) - torch.tensor([0, 0, 1, 1])
        rows = streams.output(streams.hidden(roi_pool(x[None], [cells], 3).flatten(1)))
        what, where = rows[:, : CLASSES + 1], rows[:, CLASSES + 1 : 2 * CLASSES + 1]
        torch.testing.assert_close(got[: len(own)], what.softmax(1)[:, :-1] * where.softmax(0))
        assert not got[len(own) :].any()


@pytest.mark.parametrize(
    "settings", [{"top_share": 0.3}, {"balanced": False, "guided": False, "pooling": "max"}]
)
def test_a_batch_gives_the_mean_of_its_images_losses(settings, device):
    model, (features, boxes) = detector(**settings).to(device), sample(device)
    together = model(features, regions_of(boxes), tags_of(TAGS, device))
    alone = [
        model([x], regions_of([own]), tags_of([tags], device))
        for x, own, tags in zip(features, boxes, TAGS, strict=True)
    ]
    assert set(together) == {"loss", "map_loss", "tag_loss", "refinement_loss", "regression_loss"}
    for name, value in together.items():
        torch.testing.assert_close(value, sum(each[name] for each in alone) / 3, rtol=1e-4, atol=1e-5)


def test_the_tag_loss_is_weighted_as_the_op_weighs_with_the_predictions():
    model, (features, boxes) = detector(), sample()
    regions, tags = regions_of(boxes[:1]), tags_of(TAGS[:1])
    scores = model.streams(features[:1], regions).scores
    losses, cscm = model.context(scores, features[:1], (), regions, tags)
    maps = torch.zeros(1, CLASSES, 23, 23)
    maps[:, list(TAGS[0])] = cscm.maps
    rois = F.pad(boxes[0] * 23 - torch.tensor([0, 0, 1, 1]), (1, 0))
    weights = cscm_weights(maps, tags.labels, scores.sum(1), rois, fg_threshold=0.6)[0]
    assert (weights != 1).any()
    sums = torch.stack([(scores[0] * weights.relu()).sum(0), (scores[0] * (-weights).relu()).sum(0)])
    wanted = F.binary_cross_entropy(sums, F.pad(tags.labels, (0, 0, 0, 1)), reduction="sum")
    torch.testing.assert_close(losses["tag_loss"], wanted)


@pytest.mark.parametrize("source", ["learned", "gradient", "none"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_no_tags_one_box_or_none_in_view_leave_finite_gradients(source, dtype, device):
    trunk, model = TinyTrunk(channels=CHANNELS).to(device), detector(source, top_share=0.15).to(device)
    images = [torch.randn(1, 3, 4 * h, 4 * w, device=device, requires_grad=True) for h, w in SHAPES]
    regions = regions_of(sample(device)[1])
    regions.valid[0] = False
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        metrics = model(
            [trunk(x)[0] for x in images], regions, tags_of(TAGS, device), images, with_diagnostics=True
        )
    metrics["loss"].backward()
    assert all(value.isfinite() for value in metrics.values())
    assert all(p.grad.isfinite().all() and p.grad.any() for p in (*trunk.parameters(), *model.parameters()))


def test_the_gradient_map_is_the_largest_colours_gradient_over_its_maximum():
    images = [torch.randn(1, 3, 6, 6, requires_grad=True) for _ in range(2)]
    filters = torch.randn(2, 3, 6, 6) / 9
    probabilities = torch.stack([(image * filters).sum((1, 2, 3)).sigmoid() for image in images])
    strength = filters.abs().amax(1)
    wanted = strength / strength.amax((1, 2), keepdim=True)
    torch.testing.assert_close(gradient_maps(probabilities, images, 6), wanted.expand(2, -1, -1, -1))


def test_the_shares_count_present_classes_and_real_boxes_only():
    maps = torch.ones(1, 3, 2, 2)
    maps[0, 0, 0] = 0
    rois = torch.tensor([[[0, 0, 0, 5, 5], [0, 3, 0, 3.4, 5], [0, 0, 0, -1, -1]]])
    values = torch.tensor([[[1.0, 1, 1], [-1, 1, 1], [-1, 1, 1]]])
    regions = Regions(rois[..., 1:], torch.tensor([[True, True, False]]), [2])
    tags = tags_of([(0, 1, 2)])._replace(present=torch.tensor([[True, True, False]]))
    diagnostics = detector().context.diagnostics(CSCMOutput(maps, rois, values), regions, tags)
    assert diagnostics == {"cscm_foreground": 0.75, "cscm_invalid": 0.5, "cscm_all_ones": 0.5}


def test_the_two_streams_answer_until_the_refinement_heads_have_learned():
    model, (features, boxes) = detector(start_batch=1), sample()
    regions = regions_of(boxes)
    for refined in (False, True):
        assert ("refinement_loss" in model(features, regions, tags_of(TAGS))) == refined
        scores, moved = model.score(features, regions)
        assert torch.equal(scores, model.streams(features, regions).scores) != refined
        assert torch.equal(moved, regions.boxes) != refined


def test_steps_lead_to_their_targets_and_a_mirror_undoes_itself():
    boxes, targets = random_boxes(50) / 4 + 0.3, random_boxes(50) / 4 + 0.3
    near = encode_boxes(boxes, targets)[:, 2:].amax(1) < 2
    torch.testing.assert_close(decode_boxes(boxes, encode_boxes(boxes, targets))[near], targets[near])
    torch.testing.assert_close(
        mirrored(torch.tensor([0.1, 0.2, 0.4, 0.7])), torch.tensor([0.6, 0.2, 0.9, 0.7])
    )
