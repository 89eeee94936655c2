from dataclasses import replace

import numpy as np
import pytest

from fulgurite.recipes.wsddn.results.diagnosis import most_worth_correcting, unlocated

from .records import detections, photo

NAMES, HERE, THERE = ["cat", "dog", "eel"], [9, 6, 36, 30], [50, 30, 80, 55]


def found(*rows, agreement=1.0):
    return replace(detections(*rows), agreement=np.full(3, agreement, np.float32))


def lines_for(cats, dogs=5):
    """For photos of a cat with these detections, and others of a dog that is found well."""
    photos = [photo([0])] * len(cats) + [photo([1])] * dogs
    return unlocated(NAMES, photos, cats + [found((1, 0.9, THERE))] * dogs)


@pytest.mark.parametrize(
    ("bad", "sign"),
    [
        (found((0, 0.9, HERE), agreement=0.2), "moves when the photo is mirrored or scaled"),
        (found((0, 0.9, [0, 1, 89, 60])), "fills the frame"),
        (found((0, 0.9, [60, 30, 90, 60])), "lies along the border"),
    ],
)
def test_a_sign_in_most_of_a_classs_photos_is_named_with_the_cure(bad, sign):
    good = found((0, 0.9, [0, 6, 60, 50]))  # one side on the border says nothing
    _, named, cure = lines_for([bad] * 4 + [good])
    assert named == f"  'cat': in 80% of photos, its best box {sign}." and "data.boxes=PATH" in cure
    assert lines_for([bad] + [good] * 4) == lines_for([bad] * 4) == []


def test_tags_that_share_their_box_or_nearly_all_their_photos_are_named():
    shared, apart = found((0, 0.9, HERE), (1, 0.8, HERE)), found((0, 0.9, HERE), (1, 0.8, THERE))
    both = [photo([0, 1])] * 5
    (named,) = unlocated(NAMES, [*both, photo([0])], [shared] * 6)[1:-1]
    assert named.index("'dog'") < named.index("'cat'") and "at least 83%" in named and "another tag" in named
    (named,) = unlocated(NAMES, [*both, *both, photo([0])], [apart] * 11)[1:-1]
    assert all(words in named for words in ("'cat'", "'dog'", "come together"))
    boxed = replace(both[0], drawn=photo([0, 1], [HERE, THERE]).truth)
    assert unlocated(NAMES, [*both, boxed], [apart] * 6) == []


def test_a_class_in_every_photo_gets_a_note_and_no_alarm():
    (line,) = lines_for([detections((0, 0.9, HERE))] * 5, dogs=0)
    assert line.startswith("Every photo has 'cat'")
    assert unlocated(NAMES, [], []) == []


def test_the_least_sure_photos_of_each_class_come_in_turn_with_their_tags_boxes():
    cases = {
        "sure": (photo([0]), found((0, 0.9, HERE), (2, 0.8, THERE))),
        "faint": (photo([0]), found((0, 0.2, HERE))),
        "moving": (photo([0]), found((0, 0.9, HERE), agreement=0.1)),
        "torn": (photo([0]), found((0, 0.9, HERE), (0, 0.45, THERE))),
        "dog": (photo([1]), found((1, 0.95, THERE))),
        "empty": (photo([]), found((0, 0.1, HERE))),
        "drawn": (replace(photo([0]), drawn=photo([0], [HERE]).truth), found((0, 0.01, HERE))),
    }
    names = {one: name for name, (one, _) in cases.items()}
    chosen = most_worth_correcting(*zip(*cases.values(), strict=True), np.full(3, 0.5, np.float32))
    assert [names[one] for one, _ in chosen] == ["moving", "dog", "faint", "torn", "sure"]
    assert [boxes.labels.tolist() for _, boxes in chosen] == [[0], [1], [0], [0], [0]]


def test_twenty_different_photos_are_chosen():
    photos = [photo([0, 1]) for _ in range(30)]
    scored = [found((0, 1 - place / 40, HERE), (1, 1 - place / 40, THERE)) for place in range(30)]
    assert [one for one, _ in most_worth_correcting(photos, scored, np.zeros(3))] == photos[:9:-1]
