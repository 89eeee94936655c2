from dataclasses import replace

import numpy as np

from fulgurite.recipes.wsddn.photos import GroundTruth
from fulgurite.recipes.wsddn.student.labels import pseudo_boxes, relabelled, with_drawn

from ..results.records import detections, photo

HERE, BESIDE, THERE = [9, 6, 36, 30], [30, 6, 54, 30], [63, 36, 81, 54]
PART, GROUP = [12, 9, 24, 18], [0, 0, 60, 36]


def in_pixels(rows):
    """As ``(box, label, is an object)``, in a photo of 60×90."""
    assert rows.dtype == np.float32
    return [((row[:4] * (90, 60, 90, 60)).round().tolist(), row[4], row[5]) for row in rows]


def test_touching_objects_count_and_their_parts_and_groups_only_may_be_objects():
    scored = [
        (0.5, HERE),
        (0.48, GROUP),
        (0.46, PART),
        (0.44, BESIDE),
        (0.06, THERE),
        (0.001, [0, 40, 9, 60]),
    ]
    found = detections((2, 0.9, THERE), *((0, score, box) for score, box in scored))
    assert in_pixels(pseudo_boxes(photo([0]), found)) == [
        (HERE, 0, 1),
        (GROUP, 0, 0),
        (PART, 0, 0),
        (BESIDE, 0, 1),
        (THERE, 0, 0),
    ]


def test_a_tag_leaves_a_box_to_a_surer_one_unless_it_has_no_other():
    rows = (0, 0.9, HERE), (1, 0.5, HERE), (1, 0.1, THERE)
    assert in_pixels(pseudo_boxes(photo([0, 1]), detections(*rows)))[1:] == [(HERE, 1, 0), (THERE, 1, 1)]
    assert in_pixels(pseudo_boxes(photo([0, 1]), detections(*rows[:2]))) == [(HERE, 0, 1), (HERE, 1, 1)]


def test_a_tag_past_the_cap_gets_its_top_box_and_one_without_any_gets_none():
    found = detections((0, 0.9, HERE), (1, 0.001, THERE), cap=1)
    assert in_pixels(pseudo_boxes(photo([0, 1, 2]), found)) == [(HERE, 0, 1), (THERE, 1, 1)]
    assert pseudo_boxes(photo([]), found).shape == pseudo_boxes(photo([0]), detections()).shape == (0, 6)


def test_a_tag_keeps_its_boxes_until_the_student_is_sure_of_it():
    one = photo([0, 1])
    before = pseudo_boxes(one, detections((0, 0.9, GROUP), (1, 0.9, THERE)))
    rows = relabelled(one, detections((0, 0.9, HERE), (1, 0.05, BESIDE)), before)
    assert in_pixels(rows) == [(HERE, 0, 1), (THERE, 1, 1)]
    assert in_pixels(relabelled(one, detections(), before)) == in_pixels(before)


def test_drawn_boxes_replace_those_of_their_class_and_annotated_ones_none():
    one = photo([0, 1], [PART, PART])
    rows = pseudo_boxes(one, detections((0, 0.9, GROUP), (1, 0.9, THERE)))
    assert in_pixels(with_drawn(one, rows)) == [(GROUP, 0, 1), (THERE, 1, 1)]
    drawn = GroundTruth(np.float32([HERE, BESIDE]), np.int64([0, 0]), difficult=np.array([False, True]))
    rows = with_drawn(replace(one, drawn=drawn), rows)
    assert in_pixels(rows) == [(HERE, 0, 1), (BESIDE, 0, 0), (THERE, 1, 1)]
