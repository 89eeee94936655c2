import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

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
    cscm = torch.tensor([0.6, 1.0]).view(1, 2, 1)
    Refinement(heads=1, guided=guided).losses(outputs, cscm, regions_of([boxes]), tags_of([(2,)]))[
        "refinement_loss"
    ].backward()
    assert logits.grad[0, 0].argmin(1).tolist() == [2 if box == pick else CLASSES for box in range(2)]
