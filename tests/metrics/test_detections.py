import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchmetrics import MetricCollection

from fulgurite import COCOAveragePrecision, CorLoc, VOCAveragePrecision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAN, FAR = math.nan, [900, 900, 903, 907]


@pytest.fixture(params=[VOCAveragePrecision, COCOAveragePrecision, CorLoc])
def make(request):
    return request.param


def spot(number):
    return [20 * number, 3, 20 * number + 10, 10]


def found(boxes, labels=None, scores=None):
    """Scores fall along the list unless they are given."""
    scores = scores or [1 / (place + 2) for place in range(len(boxes))]
    return truth(boxes, labels) | {"scores": torch.tensor(scores)}


def truth(boxes, labels=None, **more):
    return {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels or [0] * len(boxes)), **more}


def precisions(preds, target):
    """One image's eleven-point and all-point results."""
    rules = (VOCAveragePrecision(1), VOCAveragePrecision(1, eleven_point=False))
    return tuple(rule([preds], [target])["mean"].item() for rule in rules)


def make_images(count, seed=0):
    """Three classes on a coarse grid, so that overlaps of exactly 0.5 and shared objects are common."""
    rng = np.random.default_rng(seed)

    def boxes(number):
        corners = rng.integers(0, 2, (number, 2))
        return torch.tensor(np.hstack([corners, corners + rng.integers(2, (5, 4), (number, 2))]) * 7.0)

    preds, target = [], []
    for n, k in rng.integers(0, (9, 5), (count, 2)).tolist():
        scores, difficult = torch.tensor(rng.random(n)).float(), torch.tensor(rng.random(k) < 0.2)
        preds.append({"boxes": boxes(n), "labels": torch.tensor(rng.integers(0, 3, n)), "scores": scores})
        target.append(
            {"boxes": boxes(k), "labels": torch.tensor(rng.integers(0, 3, k)), "difficult": difficult}
        )
    return preds, target


def overlap(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def of_class(entry, label, key):
    chosen = entry["labels"] == label
    return list(zip(entry[key][chosen].tolist(), entry["boxes"][chosen].tolist(), strict=True))


def slow_average_precision(preds, target, label, eleven_point):
    objects = [of_class(entry, label, "difficult") for entry in target]
    total = sum(not difficult for image in objects for difficult, _ in image)
    if total == 0:
        return NAN
    ranked = [
        (*each, image) for image, entry in enumerate(preds) for each in of_class(entry, label, "scores")
    ]
    claimed, curve = set(), []
    for _, box, image in sorted(ranked, reverse=True):
        overlaps = [overlap(box, other) for _, other in objects[image]]
        if max(overlaps, default=0) > 0.5:
            best = overlaps.index(max(overlaps))
            if objects[image][best][0]:
                continue
            claimed.add((image, best))
        curve.append((Fraction(len(claimed), total), len(claimed) / (len(curve) + 1)))
    levels = (
        [Fraction(k, 10) for k in range(11)]
        if eleven_point
        else [Fraction(k + 1, total) for k in range(total)]
    )
    return sum(max((p for recall, p in curve if recall >= level), default=0) for level in levels) / len(
        levels
    )


def slow_corloc(preds, target, label):
    verdicts = []
    for entry, annotated in zip(preds, target, strict=True):
        if objects := of_class(annotated, label, "difficult"):
            top = sorted(of_class(entry, label, "scores"))[-1:]
            verdicts.append(any(overlap(box, other) > 0.5 for _, box in top for _, other in objects))
    return sum(verdicts) / len(verdicts) if verdicts else NAN


def test_a_curve_worked_out_on_paper():
    # Right, wrong, wrong, right, right, of four objects: the envelope is 1, 3/5, 3/5, 0 at each quarter.
    preds = found([spot(0), FAR, spot(0), spot(1), spot(2)])
    expected = ((3 * 1 + 5 * 0.6) / 11, (1 + 0.6 + 0.6) / 4)
    assert precisions(preds, truth([spot(k) for k in range(4)])) == pytest.approx(expected)


@pytest.mark.parametrize("right", range(11))
def test_a_recall_of_exactly_some_tenths_reaches_that_point(right):
    result = precisions(found([spot(k) for k in range(right)]), truth([spot(k) for k in range(10)]))
    assert result == pytest.approx(((right + 1) / 11 if right else 0, right / 10))


@pytest.mark.parametrize("make", [VOCAveragePrecision, CorLoc])
@pytest.mark.parametrize(("width", "expected"), [(5.0, 0), (5.001, 1)])
def test_the_overlap_must_be_above_a_half(make, width, expected):
    assert make(1)([found([[0, 3, width, 10]])], [truth([spot(0)])])["mean"] == expected


def test_a_detection_takes_its_best_object_even_if_that_is_claimed():
    # The second box overlaps the free object by 8/12, but the claimed one fully. COCO's rule would give 1.
    assert precisions(found([spot(0)] * 2), truth([spot(0), [2, 3, 12, 10]])) == pytest.approx((6 / 11, 0.5))


def test_difficult_objects_neither_cost_nor_count_except_for_corloc():
    target = truth([spot(0), spot(1), spot(2)], [0, 0, 1], difficult=torch.tensor([1, 0, 1]))
    preds = found([spot(0), spot(0), spot(1)])
    for metric, expected in ((VOCAveragePrecision(3), [1, NAN, NAN]), (CorLoc(3), [1, 0, NAN])):
        expected = torch.tensor(expected)
        assert_close(
            metric([preds], [target]), {"mean": expected.nanmean(), "per_class": expected}, equal_nan=True
        )


def test_corloc_worked_out_on_paper():
    preds = [
        found([FAR, spot(1), spot(2)], [0, 0, 1], [0.2, 0.9, 0.1]),  # both classes located
        found([FAR, spot(0), spot(0)], [0, 0, 1]),  # only the second best box is right; class 1 is absent
        found([spot(0)], [1]),  # no box of class 0, and the box of class 1 is on the other's object
    ]
    target = [
        truth([spot(0), spot(1), spot(2)], [0, 0, 1]),
        truth([spot(0)]),
        truth([spot(0), spot(1)], [0, 1]),
    ]
    assert_close(
        CorLoc(2)(preds, target), {"mean": torch.tensor(5 / 12), "per_class": torch.tensor([1 / 3, 0.5])}
    )


@pytest.mark.parametrize("boxes", [[spot(0), FAR], [FAR, spot(0)]])
def test_tied_scores_are_one_step_in_any_order(boxes):
    assert precisions(found(boxes, scores=[0.5, 0.5]), truth([spot(0)])) == (0.5, 0.5)


@given(st.integers(0, 12), st.integers(0, 10**6), st.booleans())
def test_both_match_the_slow_references(count, seed, eleven_point):
    images = make_images(count, seed)
    for metric, expected in (
        (
            VOCAveragePrecision(4, eleven_point=eleven_point),
            [slow_average_precision(*images, k, eleven_point) for k in range(4)],
        ),
        (CorLoc(4), [slow_corloc(*images, k) for k in range(4)]),
    ):
        expected = torch.tensor(expected)
        assert_close(metric(*images), {"mean": expected.nanmean(), "per_class": expected}, equal_nan=True)


def test_batches_add_up_on_the_device_in_any_order_and_an_index_drops_repeats(make):
    preds, target = make_images(23)
    preds = [entry | {"scores": entry["scores"].round(decimals=1).bfloat16()} for entry in preds]
    metric = make(3).to(DEVICE)
    metric.update(*make_images(5, seed=1))
    metric.reset()
    for part in torch.cat([torch.randperm(23), torch.arange(4)]).split([9, 0, 17, 1]):
        moved = [{key: value.to(DEVICE) for key, value in preds[k].items()} for k in part]
        metric.update(moved, [target[k] for k in part], part)
    result = metric.compute()
    assert_close(result, make(3)(preds, target), check_device=False, rtol=0, atol=0)
    assert {value.device.type for value in result.values()} == {DEVICE}
    metric.update(preds, target)
    with pytest.raises(ValueError, match="all or none"):
        metric.compute()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_one_class_keeps_its_dimension_and_no_images_give_nan(make):
    expected = {"mean": torch.tensor(NAN), "per_class": torch.tensor([NAN])}
    assert_close(make(1).compute(), expected, equal_nan=True)


def test_all_work_in_one_collection_whose_first_batch_is_empty():
    every = MetricCollection(
        {"ap": VOCAveragePrecision(3), "coco": COCOAveragePrecision(3), "corloc": CorLoc(3)}
    )
    every.update([found([])], [truth([])])
    every.update(*make_images(17))
    result = every.compute()
    assert result["coco_mean"] == COCOAveragePrecision(3)(*make_images(17))["mean"] > 0
    assert result["ap_mean"] == VOCAveragePrecision(3)(*make_images(17))["mean"]
    assert result["corloc_mean"] == CorLoc(3)(*make_images(17))["mean"] != result["ap_mean"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((found([FAR]), truth([FAR])), "even for one image"),
        (([found([FAR])], []), "1 images, but target has 0"),
        (([torch.ones(1, 6)], [truth([])]), r"preds\[0\] must be a dict"),
        (([truth([FAR])], [found([FAR])]), "swapped"),
        (([found([FAR]), found([FAR], [3])], [truth([])] * 2), r"preds\[1\] has label 3.*start at 1"),
        (([found([])], [truth([FAR], [-1])]), r"target\[0\] has label -1"),
        (([found([FAR], [0.5])], [truth([])]), "must be integers"),
        (([found([FAR], scores=[NAN])], [truth([])]), "NaN"),
        (([found([[0, 0, math.inf, 1]])], [truth([])]), "infinite"),
        (([found([[0, 0, 1, 1, 1]])], [truth([])]), r"\[1, 5\]"),
        (([found([])], [truth([FAR], difficult=[0, 1])]), r"\[1, 4\], \[1\] and \[2\]"),
        (([found([])], [truth([[50, 60, 10, 20]])]), "width, height"),
        (([found([])], [truth([])], [0, 1]), "index must be 1 integers"),
    ],
)
def test_a_bad_update_is_named_and_loses_nothing(arguments, message):
    metric = VOCAveragePrecision(3)
    expected = metric(*make_images(9))
    with pytest.raises((TypeError, ValueError), match=message):
        metric(*arguments)
    assert_close(metric.compute(), expected)


@pytest.mark.parametrize("classes", [0, 2.0, True, "3"])
def test_refuses_a_bad_class_count(make, classes):
    with pytest.raises(ValueError, match="num_classes"):
        make(classes)


def check_on_ranks(rank):
    """Run by each of two ranks, in the distributed test of the callbacks, to share its processes."""
    preds, target = make_images(21)
    preds = [entry | {"scores": entry["scores"].round(decimals=1)} for entry in preds]
    preds[:4] = [found([])] * 4
    shares = [
        ((torch.arange(22) % 21)[rank::2], True),
        (torch.arange(21).split([4, 17])[rank], False),  # a rank with images, but no detections
        (torch.arange(21).split([21, 0])[rank], True),
    ]
    for make in (VOCAveragePrecision, COCOAveragePrecision, CorLoc):
        for share, indexed in shares:
            metric = make(3).to(torch.bfloat16)  # as a "bf16-true" Trainer does
            for part in share.split(5) if len(share) else ():
                metric.update([preds[k] for k in part], [target[k] for k in part], part if indexed else None)
            assert_close(metric.compute(), make(3)(preds, target), rtol=0, atol=0)


CROWD = [100, 0, 200, 100]


@pytest.mark.parametrize(
    ("box", "label", "precision"),
    [
        ([110, 10, 120, 20], 0, 1),
        ([195, 10, 205, 20], 0, 1),  # exactly half inside
        ([196, 10, 206, 20], 0, 0.25),
        ([0, 0, 400, 400], 0, 0.25),
        ([110, 10, 110, 20], 0, 0.25),
        ([110, 10, 120, 20], 1, 0.25),
    ],
)
def test_detections_inside_a_crowd_of_their_class_are_ignored(box, label, precision):
    target = truth([CROWD, spot(0)], [label, 0], iscrowd=[1, 0])
    result = VOCAveragePrecision(2)([found([box] * 3 + [spot(0)])], [target])
    assert result["mean"].item() == pytest.approx(precision)


def test_an_object_goes_before_the_crowd_that_it_stands_in():
    target = truth([CROWD, [100, 0, 200, 60], spot(0)], iscrowd=[1, 0, 0])
    assert precisions(found([CROWD, CROWD, spot(0)]), target) == (1, 1)


def test_corloc_leaves_out_what_a_crowd_makes_unknown():
    mixed, inside = truth([CROWD, spot(0)], iscrowd=[1, 0]), [110, 10, 120, 20]
    preds = [found([box]) for box in (spot(0), FAR, inside, FAR)]
    assert CorLoc(1)(preds, [mixed] * 3 + [truth([CROWD], iscrowd=[1])])["mean"] == 0.5
