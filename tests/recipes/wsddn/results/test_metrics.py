from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, average_precision_score, f1_score

from fulgurite.recipes.wsddn.results.metrics import evaluate

from .records import detections, photo

NAMES, HERE, THERE = ["cat", "dog", "eel"], [3, 5, 33, 25], [50, 30, 80, 55]
FOUND = [
    detections((0, 0.875, HERE), (1, 0.125, HERE)),
    detections((1, 0.75, HERE), (0, 0.375, THERE)),
    detections((0, 0.625, THERE)),
    detections(),
]
BOXED = [photo([0], [HERE]), photo([1], [THERE]), photo([0]), photo([], [])]


def test_a_report_worked_out_on_paper():
    train = [photo([0, 1], [HERE, THERE]), photo([0], [THERE]), photo([1])]
    in_train = [detections((0, 0.9, HERE), (1, 0.1, THERE), cap=1), *FOUND[:2]]
    report, thresholds = evaluate(NAMES, BOXED, FOUND, train, in_train)
    # Without the dog's photo, the cat's threshold is 0.3125, and without the second cat's it is 0.625.
    tags = {"tag_f1": pytest.approx((2 / 4 + 1) / 2), "tag_map": 1, "tag_accuracy": 0.5, "proxy_score": 1}
    assert report.metrics == {"map": 0.5, "coco_map": 0.5, "train_set/corloc": 0.75} | tags
    assert report.chance.keys() == report.metrics.keys() - {"coco_map", "proxy_score"}
    assert thresholds.tolist() == [0.5, 0.4375, 0.46875]
    columns = ("class", "photos", "AP", "COCO AP", "CorLoc", "tag F1", "threshold")
    rows = [
        ("cat", 2, 1, 1, 0.5, 0.5, 0.5),
        ("dog", 1, 0, 0, 1, 1, 0.4375),
        ("eel", 0, None, None, None, None, 0.46875),
    ]
    assert report.tables["classes"] == [dict(zip(columns, row, strict=True)) for row in rows]
    text = "\n".join(report.lines)
    assert all(words in text for words in ("on 3 validation", "on 2 training", "cross-validated", "'eel'"))


@pytest.mark.parametrize(("ids", "expected"), [((3, 7), 0.5), ((7, 3), 0.25)])
def test_cocos_map_wants_tight_boxes_and_settles_ties_by_image_id(ids, expected):
    val = [replace(each, id=own) for each, own in zip((BOXED[0], BOXED[3]), ids, strict=True)]
    report, _ = evaluate(NAMES, val, [detections((0, 0.5, [3, 5, 33, 19.5]))] * 2)  # at IoU 0.725
    assert report.metrics["coco_map"] == expected and f"COCO's mAP {expected:.4f}" in report.lines[1]


def test_boxes_play_no_part_in_the_thresholds_or_tag_figures():
    with_boxes, expected = evaluate(NAMES, BOXED, FOUND)
    report, thresholds = evaluate(NAMES, [photo(each.tags) for each in BOXED], FOUND)
    assert thresholds.tolist() == expected.tolist()
    assert report.metrics | {"map": 0.5, "coco_map": 0.5} == with_boxes.metrics != report.metrics
    assert "No mAP" in report.lines[0]


def test_tag_figures_at_given_thresholds_are_scikit_learns():
    rng = np.random.default_rng(0)
    tagged = rng.random((41, 3)) < 0.4
    scores = np.float32(rng.integers(0, 6, tagged.shape) + 3 * tagged) / 8
    found = [detections(*((label, score, HERE) for label, score in enumerate(row))) for row in scores]
    given = np.float32([0.5, 0.3, 0.8])
    report, thresholds = evaluate(
        NAMES, [photo(np.flatnonzero(row)) for row in tagged], found, thresholds=given
    )
    expected = {
        "tag_accuracy": accuracy_score(tagged, scores > given),
        "tag_f1": f1_score(tagged, scores > given, average="macro"),
        "tag_map": average_precision_score(tagged, scores),
        "proxy_score": average_precision_score(tagged, scores),  # of one view, which nothing disagrees with
    }
    assert report.metrics == pytest.approx(expected) and (thresholds == given).all()
    assert "checkpoint's thresholds" in report.lines[-2]


@pytest.mark.parametrize(("count", "metrics"), [(0, {}), (2, {"tag_accuracy": 0})])
def test_what_cannot_be_measured_is_left_out_and_explained(count, metrics):
    report, thresholds = evaluate(NAMES, [photo([], [])] * count, FOUND[:count])
    assert report.metrics == metrics and np.isfinite(thresholds).all() and "has a tag" in report.lines[-1]


def test_thresholds_that_fit_noise_do_not_raise_the_figures():
    """Chosen and judged on the same photos, they give such scores an F1 above what any blind guess has."""
    rng, names, figures, own = np.random.default_rng(0), list("abcdefgh"), [], []
    for _ in range(8):
        tagged, scores = rng.random((30, 8)) < 0.15, rng.random((30, 8), np.float32)
        val = [photo(np.flatnonzero(row)) for row in tagged]
        found = [detections(*((c, x, HERE) for c, x in enumerate(row)), classes=8) for row in scores]
        report, thresholds = evaluate(names, val, found)
        figures.append(report.metrics["tag_f1"] - report.chance["tag_f1"].level)
        fitted = evaluate(names, val, found, thresholds=thresholds)[0]
        own.append(fitted.metrics["tag_f1"] - report.chance["tag_f1"].level)
    assert np.mean(figures) < 0 and np.mean(own) > 0.05


def test_no_rank_waits_for_another(monkeypatch):
    expected = evaluate(NAMES, BOXED, FOUND, BOXED, FOUND)[0].metrics
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)  # with no group to gather from
    assert evaluate(NAMES, BOXED, FOUND, BOXED, FOUND)[0].metrics == expected


def test_the_proxy_score_is_the_tag_map_times_the_tagged_classes_agreement():
    agreed = np.float32([[1, 0, 0], [0, 0.25, 0], [0.5, 1, 1], [1, 1, 1]])
    found = [replace(each, agreement=own) for each, own in zip(FOUND, agreed, strict=True)]
    val = [photo([0]), photo([1]), photo([0]), photo([])]
    metrics = evaluate(NAMES, val, found)[0].metrics
    assert metrics["consistency"] == metrics["proxy_score"] == (0.75 + 0.25) / 2
    metrics = evaluate(NAMES, val, found[::-1])[0].metrics
    assert metrics["proxy_score"] == metrics["tag_map"] * metrics["consistency"] < metrics["consistency"]
