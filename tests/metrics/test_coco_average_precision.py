import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite import COCOAveragePrecision

from .test_detections import FAR, NAN, found, make_images, of_class, overlap, spot, truth


def mean(preds, target, index=None):
    return COCOAveragePrecision(2)(preds, target, index)["mean"].item()


def share_inside(box, region):
    inside = [*map(max, box[:2], region[:2]), *map(min, box[2:], region[2:])]
    return overlap(box, inside) if inside[0] < inside[2] and inside[1] < inside[3] else 0


def slow_verdicts(entry, annotated, label, least):
    """The score of each detection that counts, and whether it is right."""
    flags = (of_class(annotated, label, key) for key in ("difficult", "iscrowd"))
    free = [(box, hard or crowd, crowd) for (hard, box), (crowd, _) in zip(*flags, strict=True)]
    for score, box in sorted(of_class(entry, label, "scores"), key=lambda each: -each[0]):
        choices = [
            (not ignored, (share_inside if crowd else overlap)(box, other), place)
            for place, (other, ignored, crowd) in enumerate(free)
        ]
        counts, _, place = max((each for each in choices if each[1] >= least), default=(True, 0, None))
        if place is not None and not free[place][2]:
            del free[place]
        if counts:
            yield score, place is not None


def slow_average_precision(preds, target, label):
    total = sum(int(((t["labels"] == label) & ~t["difficult"] & ~t["iscrowd"]).sum()) for t in target)
    if total == 0:
        return NAN
    points = []
    for least in np.linspace(0.5, 0.95, 10):
        rows = [row for pair in zip(preds, target, strict=True) for row in slow_verdicts(*pair, label, least)]
        hits = np.cumsum([right for _, right in sorted(rows, key=lambda row: -row[0])])
        precision = hits / np.arange(1, len(hits) + 1)
        points += [precision[hits / total >= level].max(initial=0) for level in np.linspace(0, 1, 101)]
    return float(np.mean(points))


@given(st.integers(0, 12), st.integers(0, 10**6))
def test_it_matches_the_slow_reference_with_ties_crowds_and_difficult_objects(count, seed):
    preds, target = make_images(count, seed)
    preds = [entry | {"scores": entry["scores"].round(decimals=1)} for entry in preds]
    target = [entry | {"iscrowd": torch.rand(len(entry["labels"])) < 0.15} for entry in target]
    expected = torch.tensor([slow_average_precision(preds, target, label) for label in range(4)])
    assert_close(COCOAveragePrecision(4)(preds, target)["per_class"], expected, equal_nan=True)


@pytest.mark.parametrize(("width", "expected"), [(4.9, 0), (5.0, 0.1), (7.5, 0.6), (10.0, 1)])
def test_each_overlap_that_is_reached_adds_a_tenth(width, expected):
    assert mean([found([[0, 3, width, 10]])], [truth([spot(0)])]) == pytest.approx(expected)


@pytest.mark.parametrize(("right", "points"), [(6, 31), (7, 35)])
def test_recall_is_compared_in_floats_as_pycocotools_does(right, points):
    preds, target = found([spot(k) for k in range(right)]), truth([spot(k) for k in range(20)])
    assert mean([preds], [target]) == pytest.approx(points / 101)


@pytest.mark.parametrize(("wrong", "label", "expected"), [(99, 0, 0.01), (100, 0, 0), (100, 1, 1)])
def test_an_image_has_a_hundred_detections_of_each_class(wrong, label, expected):
    preds = found([FAR] * wrong + [spot(0)], [label] * wrong + [0])
    assert mean([preds], [truth([spot(0)])]) == pytest.approx(expected)


@pytest.mark.parametrize(("flag", "expected"), [("iscrowd", 1), ("difficult", 0.5)])
def test_a_crowd_excuses_many_detections_and_a_difficult_object_one(flag, expected):
    assert mean([found([FAR, FAR, spot(0)])], [truth([FAR, spot(0)], **{flag: [1, 0]})]) == expected


@pytest.mark.parametrize(("index", "expected"), [(None, 1), ([3, 7], 1), ([7, 3], 0.5)])
def test_tied_scores_count_in_the_order_of_the_index(index, expected):
    assert mean([found([spot(0)])] * 2, [truth([spot(0)]), truth([])], index) == expected
