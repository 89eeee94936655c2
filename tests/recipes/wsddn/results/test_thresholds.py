import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.wsddn.photos import Detections
from fulgurite.recipes.wsddn.results.thresholds import above_thresholds, choose_thresholds, without_nested

from .records import detections


def f1(scores, tagged, threshold):
    return 2 * (tagged & (scores > threshold)).sum() / (tagged.sum() + (scores > threshold).sum())


def test_thresholds_worked_out_on_paper():
    columns = [
        ([0.9, 0.7, 0.5, 0.1], [1, 0, 1, 0], 0.3),  # F1 is 2/3, 1/2, 4/5, 2/3 down the list
        ([0.9, 0.7, 0.5, 0.1], [1, 0, 0, 1], 0.8),  # 2/3 at the top and at the bottom: the higher wins
        ([0.9, 0.7, 0.5, 0.2], [1, 1, 1, 1], 0.1),  # in every photo
        ([0.2, 0.1, 0.0, 0.0], [0, 0, 0, 0], 0.3),  # in none: the others' median
        ([0.6, 0.1, 0.0, 0.0], [0, 0, 1, 0], 0.6),  # never scored where it is: raised above its false alarms
    ]
    scores, tagged, expected = (np.array(part).T for part in zip(*columns, strict=True))
    thresholds = choose_thresholds(scores.astype(np.float32), tagged.astype(bool))
    assert thresholds.dtype == np.float32 and thresholds == pytest.approx(expected)


def test_neighbouring_floats_are_kept_apart():
    for low in (np.float32(0.5), np.nextafter(np.float32(0.5), np.float32(1))):
        scores = np.float32([[low], [np.nextafter(low, np.float32(1))]])
        tagged = np.array([[False], [True]])
        assert ((scores > choose_thresholds(scores, tagged)) == tagged).all()


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=15))
def test_no_threshold_has_a_better_f1(rows):
    scores, tagged = np.array([(1, True), *rows]).T
    scores, tagged = np.float32(scores / 7), tagged.astype(bool)
    (chosen,) = choose_thresholds(scores[:, None], tagged[:, None])
    assert chosen not in scores
    assert f1(scores, tagged, chosen) == max(f1(scores, tagged, step / 14) for step in range(15))


def test_given_tags_each_keeps_its_top_box_and_other_classes_none():
    found = detections((0, 0.75, [0, 0, 5, 7]), (2, 0.5, [1, 1, 5, 7]), (2, 0.25, [2, 2, 5, 7]))
    for threshold, tags, scores in ((1, [0, 2], [0.75, 0.5]), (0, [2], [0.5, 0.25]), (0, [], [])):
        assert above_thresholds(found, np.float32([threshold] * 3), tags).scores.tolist() == scores


def test_confident_boxes_are_strictly_above_and_include_a_top_box_past_the_cap():
    rows = [(0, 0.75, [0, 0, 5, 7]), (0, 0.5, [1, 1, 5, 7]), (2, 0.25, [2, 2, 5, 7])]
    kept = above_thresholds(detections(*rows, cap=2), np.float32([0.5, -1, 0.1]))
    assert (
        list(zip(kept.labels.tolist(), kept.scores.tolist(), kept.boxes.tolist(), strict=True)) == rows[::2]
    )


def test_parts_and_groups_of_a_better_box_of_the_class_are_dropped():
    whole, part, group, beside = [10, 10, 30, 50], [12, 10, 20, 20], [0, 0, 90, 60], [25, 10, 45, 50]
    boxes = np.array([whole, part, part, group, beside], np.float32)
    scores, labels = np.linspace(1, 0.5, 5, dtype=np.float32), np.array([0, 0, 1, 0, 0])
    kept = without_nested(Detections(boxes, scores, labels, boxes[:2], scores[:2]), 0.5)
    assert (kept.boxes.tolist(), kept.labels.tolist()) == ([whole, part, beside], [0, 1, 0])


def test_calibrated_scores_get_thresholds_well_below_their_tagged_photos_median_but_not_far():
    scores = np.float32([[0.9, 0.9, 0.9], [0.8, 0.8, 0.1], [0.7, 0.6, 0.05], [0.1, 0.2, 0]])
    tagged = np.array([[1, 1, 0], [1, 1, 1], [1, 0, 1], [1, 0, 0]], bool)
    assert choose_thresholds(scores, tagged) == pytest.approx([0.05, 0.7, 0.025])
    assert choose_thresholds(scores, tagged, True) == pytest.approx([0.4 * 0.75, 0.8 * 0.85, 0.4 * 0.075])
