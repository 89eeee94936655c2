import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score

from fulgurite import VOCAveragePrecision
from fulgurite.recipes.wsddn.results.chance import corloc_chance, map_chance, tag_chances
from fulgurite.recipes.wsddn.results.metrics import evaluate

from .records import detections, photo

WHOLE, LARGE, CORNER = [0, 0, 90, 60], [2, 1, 88, 60], [0, 0, 9, 8]
# Half of the cats and a quarter of the dogs fill their photos.
PHOTOS = [photo([k % 2], [LARGE if k % 8 in (0, 1, 2) else CORNER]) for k in range(24)]


def test_corloc_is_that_of_the_best_centred_box():
    assert corloc_chance([*PHOTOS, photo([0]), photo([], [])], 3).level == pytest.approx(0.375)
    assert corloc_chance([photo([1], [[33, 22, 57, 38]])], 3).level == 1


@pytest.mark.parametrize("eleven_point", [True, False])
def test_map_is_the_metrics_for_that_box_with_random_scores(eleven_point):
    rng, metric = np.random.default_rng(1), VOCAveragePrecision(3, eleven_point=eleven_point)
    target = [{"boxes": each.truth.boxes, "labels": each.truth.labels} for each in PHOTOS]
    draws = [
        metric([{"boxes": [WHOLE] * 2, "labels": [0, 1], "scores": rng.random(2)} for _ in PHOTOS], target)
        for _ in range(60)
    ]
    expected = np.mean([draw["mean"] for draw in draws])
    assert map_chance(PHOTOS, 3, eleven_point).level == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_on_small_objects_chance_is_a_random_proposal():
    photos, boxes = [photo([0], [CORNER]) for _ in range(40)], np.float32([CORNER, WHOLE, LARGE, WHOLE])
    proposals = dict.fromkeys(photos, boxes)
    assert (corloc_chance(photos, 1).level, corloc_chance(photos, 1, proposals).level) == (0, 0.25)
    rng, metric = np.random.default_rng(1), VOCAveragePrecision(1)
    target = [{"boxes": each.truth.boxes, "labels": each.truth.labels} for each in photos]
    draws = [
        metric(
            [{"boxes": rng.choice(boxes, 1), "labels": [0], "scores": rng.random(1)} for _ in photos], target
        )
        for _ in range(80)
    ]
    expected = np.mean([draw["mean"] for draw in draws])
    assert map_chance(photos, 1, True, proposals).level == pytest.approx(expected, rel=0.2)


def test_the_tags_chances_are_scikit_learns_for_blind_answers():
    rng = np.random.default_rng(0)
    tagged = np.array([[1, 0]] * 11 + [[1, 1]] * 3 + [[0, 0]] * 6, bool)
    ranked = [average_precision_score(tagged, rng.random(tagged.shape)) for _ in range(100)]
    assert {name: chance.level for name, chance in tag_chances(tagged).items()} == {
        "tag_accuracy": 0.55,
        "tag_f1": pytest.approx(f1_score(tagged, np.ones_like(tagged), average="macro")),
        "tag_map": pytest.approx(np.mean(ranked), abs=0.03),
    }


def test_every_figure_of_a_blind_detector_is_called_chance_and_none_of_a_perfect_one():
    rng = np.random.default_rng(0)
    blind = [detections((0, rng.random(), WHOLE), (1, rng.random(), WHOLE), classes=2) for _ in PHOTOS]
    perfect = [detections((each.tags[0], 0.9, each.truth.boxes[0]), classes=2) for each in PHOTOS]
    for found, words in ((blind, "(no better than chance, 0."), (perfect, "1.0000 (chance 0.")):
        lines = evaluate(["cat", "dog"], PHOTOS, found, PHOTOS, found)[0].lines
        assert lines.pop(1).startswith("COCO's mAP")  # which has no chance level
        assert len(lines) == 5 and all(words in line for line in lines)
