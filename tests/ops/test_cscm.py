import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import clip_boxes_to_image

from fulgurite.functional import cscm_weights

from ..support import FLOATS, golden_cases, needs_gpu, on
from . import references


def regions(device, *sizes):
    return [x.to(device) for x in references.random_regions(*sizes)]


def check(*inputs, **options):
    expected = references.cscm_weights(*inputs, **options).float()
    assert_close(cscm_weights(*inputs, **options)[0].cpu(), expected, atol=2e-5, rtol=1e-5, check_dtype=False)


@golden_cases("cscm")
def test_matches_the_original_kernel(case, device):
    case = on(device, case)
    inputs = [case[name] for name in ("maps", "labels", "predictions", "rois")]
    weights, positives, negatives = cscm_weights(
        *inputs, context_scale=case["context_scale"], area_sqrt=case["area_sqrt"]
    )
    assert_close(weights, case["weights"])
    assert torch.equal(positives, case["labels"])
    assert torch.equal(negatives, torch.zeros_like(positives))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_continuous_boxes_are_clipped_and_cover_the_same_pixels(device, dtype):
    maps, labels, predictions, rois = regions(device, 2, 2, (21, 30), 60)
    sizes, rois = torch.tensor([[21, 24], [17, 30]], device=device), rois.to(dtype)
    inclusive = rois.float().clone()
    for roi in inclusive:
        height, width = sizes[int(roi[0])].tolist()
        roi[1:] = clip_boxes_to_image(roi[1:], (height, width)) - roi.new_tensor([0, 0, 1, 1])
    expected = cscm_weights(maps, labels, predictions, inclusive, image_sizes=sizes)
    assert_close(cscm_weights(maps, labels, predictions, rois, image_sizes=sizes, continuous=True), expected)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(
    size=st.tuples(st.sampled_from([3, 31, 32, 33, 70]), st.sampled_from([2, 19, 45])),
    context_scale=st.sampled_from([1.2, 1.8, 2.0, 3.0, 1e9]),
    fg_threshold=st.sampled_from([0.05, 0.1]),
    area_sqrt=st.booleans(),
)
def test_matches_counting_pixels(device, size, context_scale, fg_threshold, area_sqrt):
    torch.manual_seed(sum(size))
    check(
        *regions(device, 2, 2, size, 40),
        context_scale=context_scale,
        fg_threshold=fg_threshold,
        area_sqrt=area_sqrt,
    )


@pytest.mark.parametrize(("size", "boxes"), [((300, 6), 30), ((19, 1030), 30), ((12, 9), 600)])
def test_more_rows_columns_and_boxes_than_a_tile(device, size, boxes):
    maps, labels, predictions, rois = regions(device, 1, 1, size, boxes)
    check(maps, torch.ones_like(labels), predictions, rois)


@needs_gpu
def test_full_size():
    check(*regions("cuda", 2, 2, (688, 917), 300))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_dtypes(device, dtype):
    maps, labels, predictions, rois = regions(device, 1, 2, (21, 30), 20)
    check(maps.to(dtype), labels.bool(), predictions.to(dtype), rois.long())


def test_padding_changes_nothing(device):
    maps, labels, predictions, rois = regions(device, 2, 2, (40, 27), 80)
    sizes = torch.tensor([[40, 20], [25, 27]], device=device)
    together = cscm_weights(F.pad(maps, (0, 3, 0, 2), value=1), labels, predictions, rois, image_sizes=sizes)[
        0
    ]
    for image, (height, width) in enumerate(sizes.tolist()):
        own, mine = slice(image, image + 1), rois[:, 0] == image
        alone = cscm_weights(
            maps[own, :, :height, :width], labels[own], predictions[own], F.pad(rois[mine, 1:], (1, 0))
        )
        assert_close(together[mine], alone[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "lack", ["boxes", "classes", "labels", "foreground", "pixels", "valid boxes", "numbers"]
)
def test_with_nothing_to_go_on_all_weights_are_one(device, lack):
    maps, labels, predictions, rois = regions(device, 2, 2, (11, 14), 9)
    broken = F.pad(torch.full_like(rois[:, 1:], torch.nan), (1, 0))
    inputs = {
        "boxes": (maps, labels, predictions, rois[:0]),
        "classes": (maps[:, :0], labels[:, :0], predictions[:, :0], rois),
        "labels": (maps, labels * 0, predictions, rois),
        "foreground": (maps * 0, labels, predictions, rois),
        "pixels": (maps[:, :, :0], labels, predictions, rois),
        "valid boxes": (maps, labels, predictions, rois[:, [0, 3, 4, 1, 2]]),
        "numbers": (maps * torch.nan, labels, predictions, broken),
    }[lack]
    assert torch.equal(cscm_weights(*inputs)[0].cpu(), torch.ones(len(inputs[3]), inputs[0].shape[1]))


def test_no_gradient_flows(device):
    results = cscm_weights(*[x.requires_grad_() for x in regions(device, 1, 1, (9, 8), 4)])
    assert not any(result.requires_grad for result in results)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"maps": torch.zeros(3, 8, 9)}, r"maps must have shape \[B, C, H, W\]"),
        ({"maps": torch.zeros(2, 3, 8, 9, dtype=torch.uint8)}, "maps must be floating point"),
        ({"maps": torch.zeros(1).expand(2, 3, 8, 40_000)}, "at most 32768"),
        ({"labels": torch.zeros(2)}, r"labels must have shape \[B, C\]"),
        ({"predictions": torch.zeros(3, 2)}, r"predictions must have shape \[2, 3\]"),
        ({"rois": torch.zeros(4, 4)}, r"rois must have shape \[R, 5\]"),
        ({"rois": torch.zeros(4, 5, device="meta")}, "one device"),
        ({"rois": torch.full((4, 5), 2.0)}, "index of an image"),
        (
            {"rois": torch.full((4, 5), 2.0), "image_sizes": torch.ones(2, 2), "continuous": True},
            "index of an image",
        ),
        ({"image_sizes": torch.tensor([[9, 8], [8, 9]])}, r"\(height, width\) pairs that fit"),
        ({"context_scale": 0.5}, "context_scale must be above 1"),
        ({"fg_threshold": 10}, "fg_threshold must be at most 1"),
    ],
)
def test_bad_input_is_named(change, words):
    good = dict(zip(("maps", "labels", "predictions", "rois"), regions("cpu", 2, 3, (8, 9), 4), strict=True))
    with pytest.raises((ValueError, TypeError), match=words):
        cscm_weights(**good | change)
