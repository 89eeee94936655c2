import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from fulgurite.recipes.wsddn.model.cscm import CSCMOutput
from fulgurite.recipes.wsddn.model.refinement import Refinement
from fulgurite.recipes.wsddn.model.regions import encode_boxes
from fulgurite.recipes.wsddn.model.streams import Outputs

from .samples import CLASSES, random_boxes, regions_of, tags_of


def slow_picks(scores, boxes, share, floor):
    order = scores.argsort(descending=True)[: max(1, int(share * len(boxes)))].tolist()
    iou = box_iou(boxes, boxes)
    apart = [i for place, i in enumerate(order) if all(iou[i, better] < 0.2 for better in order[:place])]
    return [i for i in apart if scores[i] >= floor * scores.max()]


def slow_losses(module, outputs, boxes, tags):
    """One image, box by box."""
    total, distance, previous = 0, 0, outputs.scores[0]
    for logits, steps in zip(outputs.logits[0], outputs.deltas[0], strict=True):
        picks = [
            (i, c) for c in tags for i in slow_picks(previous[:, c], boxes, module.top_share, module.floor)
        ]
        overlap, nearest = box_iou(boxes, boxes[[i for i, _ in picks]]).max(1)
        inside = overlap > 0.5
        misses = torch.where(overlap > 0.2, module.near_miss_weight, 1.0) * ~inside
        for box, (pick, label) in enumerate(picks[place] for place in nearest):
            weight = previous[pick, label] / len(boxes)
            if module.balanced:
                weight = 1 / inside.sum() if inside[box] else misses[box] / misses.sum()
            total += weight * F.cross_entropy(logits[box], torch.tensor(label if inside[box] else CLASSES))
            target = 4 * encode_boxes(boxes[box], boxes[pick])
            distance += (
                inside[box] * weight * F.smooth_l1_loss(steps[box], target, reduction="sum", beta=0.1) / 4
            )
        previous = logits.softmax(1)
    return {"refinement_loss": 2 * total, "regression_loss": 2 * distance}


@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 41),
    top_share=st.sampled_from([0.0, 0.15, 0.5]),
    floor=st.sampled_from([0.0, 0.7]),
    balanced=st.booleans(),
)
def test_losses_equal_a_loop_over_the_boxes(seed, count, top_share, floor, balanced):
    torch.manual_seed(seed)
    module = Refinement(
        heads=3,
        top_share=top_share,
        floor=floor,
        balanced=balanced,
        near_miss_weight=3.0,
        regression=1.0,
        weight=2.0,
    )
    boxes = random_boxes(count)
    outputs = Outputs(
        torch.rand(1, count, CLASSES), torch.randn(1, 3, count, CLASSES + 1), torch.randn(1, 3, count, 4)
    )
    got = module.losses(outputs, None, regions_of([boxes]), tags_of([(1, 4)]))
    torch.testing.assert_close(got, slow_losses(module, outputs, boxes, (1, 4)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("balanced", [False, True])
def test_an_image_without_tags_is_all_background(balanced):
    logits = torch.randn(1, 1, 9, CLASSES + 1)
    outputs = Outputs(torch.rand(1, 9, CLASSES), logits, torch.randn(1, 1, 9, 4))
    got = Refinement(heads=1, balanced=balanced, regression=1.0).losses(
        outputs, None, regions_of([random_boxes(9)]), tags_of([()])
    )
    torch.testing.assert_close(got["refinement_loss"], -logits.log_softmax(3)[..., -1].mean())
    assert got["regression_loss"] == 0


@pytest.mark.parametrize(("guided", "pick"), [(False, 0), (True, 1)])
def test_guidance_picks_by_cscms_weights(guided, pick):
    boxes = torch.tensor([[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1]])
    logits = torch.zeros(1, 1, 2, CLASSES + 1, requires_grad=True)
    outputs = Outputs(
        torch.tensor([0.9, 0.01]).view(1, 2, 1).expand(1, 2, CLASSES), logits, torch.zeros(1, 1, 2, 4)
    )
    cscm = CSCMOutput(None, None, torch.tensor([0.6, 1.0]).view(1, 2, 1))
    Refinement(heads=1, guided=guided).losses(outputs, cscm, regions_of([boxes]), tags_of([(2,)]))[
        "refinement_loss"
    ].backward()
    assert logits.grad[0, 0].argmin(1).tolist() == [2 if box == pick else CLASSES for box in range(2)]


def taught(module, regions, tags, scores, cscm=None):
    """The class that one head is taught for each box of each image."""
    batch, count = regions.valid.shape
    logits = torch.zeros(batch, 1, count, CLASSES + 1, requires_grad=True)
    outputs = Outputs(scores, logits, torch.zeros(batch, 1, count, 4))
    module.losses(outputs, cscm, regions, tags_of(tags))["refinement_loss"].backward()
    return logits.grad[:, 0].argmin(2).tolist()


@pytest.mark.parametrize(("confidence", "pick"), [(None, 1), ([1, 1, 0.2], 1), ([1, 0.2, 1], 2)])
def test_objectness_picks_a_whole_object_and_of_two_the_surer_proposal(confidence, pick):
    boxes = torch.tensor([[0.1, 0.1, 0.2, 0.4], [0.1, 0.1, 0.4, 0.6], [0.6, 0.3, 0.9, 0.8]])
    maps = torch.zeros(1, 1, 10, 10)
    maps[..., 1:6, 1:4], maps[..., 3:8, 6:9] = 1, 0.8
    cscm = CSCMOutput(maps, None, torch.tensor([1, 0.5, 0.5]).view(1, 3, 1))  # which prefers the part
    regions = regions_of([boxes])._replace(confidence=confidence and torch.tensor([confidence]))
    module = Refinement(heads=1, guided=True, objectness=True)
    (labels,) = taught(module, regions, [(2,)], torch.ones(1, 3, CLASSES), cscm)
    assert labels == [2 if box == pick else CLASSES for box in range(3)]


@pytest.mark.parametrize("top_share", [0.0, 0.15])
def test_all_drawn_boxes_replace_the_pseudo_boxes_of_their_class_and_image(top_share):
    row = [[0.025 * place, 0.1, 0.025 * place + 0.05, 0.3] for place in range(20)]  # neighbours at IoU 1/3
    boxes = torch.tensor([*row, [0.1, 0.5, 0.3, 0.9], [0.6, 0.5, 0.9, 0.8]])
    scores = torch.zeros(2, 22, CLASSES)
    scores[:, 20, 1] = scores[:, 21, 4] = 0.9
    regions = regions_of([boxes, boxes])._replace(drawn=torch.tensor([[1] * 20, [-1] * 20]))
    drawn, other = taught(Refinement(heads=1, top_share=top_share), regions, [(1, 4)] * 2, scores)
    assert drawn == [1] * 20 + [CLASSES, 4] and other == [CLASSES] * 20 + [1, 4]
