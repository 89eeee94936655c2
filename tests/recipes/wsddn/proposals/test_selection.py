import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.wsddn.proposals.source import select


@given(st.integers(0, 2**31), st.integers(0, 200), st.integers(1, 30))
def test_against_a_dict(seed, count, max_boxes):
    random = np.random.default_rng(seed)
    corners, scores = random.integers(-1, 7, (count, 4)).astype(np.float32), random.normal(size=count)
    best = {}
    for box, score in zip(corners.tolist(), scores, strict=True):
        x1, y1, x2, y2 = box = tuple(min(max(v, 0), side) for v, side in zip(box, (5, 3, 5, 3), strict=True))
        if x2 > x1 and y2 > y1:
            best[box] = max(score, best.get(box, -np.inf))
    expected = sorted(sorted(best, key=best.get)[-max_boxes:])
    assert list(map(tuple, select(corners, scores, (3, 5), max_boxes).tolist())) == expected


def test_without_scores_the_choice_is_even_and_ignores_the_order():
    corners = np.array([[x, y, x + 1, y + 1] for x in range(60) for y in range(40)], np.float32)
    chosen = select(corners, None, (40, 60), 400)
    quarters = np.histogram2d(chosen[:, 0], chosen[:, 1], 2, [(0, 60), (0, 40)])[0]
    assert quarters.sum() == 400
    assert quarters.min() > 80
    assert np.array_equal(chosen, select(corners[::-1], np.full(2400, np.nan), (40, 60), 400))
