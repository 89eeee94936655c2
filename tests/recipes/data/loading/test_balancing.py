from dataclasses import replace

import numpy as np

from fulgurite.recipes.data.loading.balancing import WeightedBatches, balancing_weights

LABELS = np.repeat([0, 1, 2], [90, 24, 6])
WEIGHTS = balancing_weights(LABELS, np.arange(3)[:, None])


def test_classes_weigh_the_same_and_an_image_goes_by_its_rarest():
    np.testing.assert_allclose(np.bincount(LABELS, WEIGHTS[LABELS]), 40)
    weights = balancing_weights(LABELS, np.array([[0, -1], [-1, -1], [0, 1]]))
    np.testing.assert_allclose(weights / weights[2], [6 / 96, 6 / 24, 1])


def test_an_epoch_is_even_shared_out_and_resumed():
    whole = WeightedBatches(120, 12, weights=WEIGHTS[LABELS])
    drawn = np.concatenate(list(whole))
    assert abs(np.bincount(LABELS[drawn]) - 40).max() <= 5
    assert (abs(np.bincount(drawn, minlength=120) - WEIGHTS[LABELS]) < 1).all()
    halves = [list(replace(whole, batch_size=6, rank=rank, world_size=2)) for rank in range(2)]
    assert [first + second for first, second in zip(*halves, strict=True)] == list(whole)
    assert list(replace(whole, position=lambda: (0, 4))) == list(whole)[4:]
    assert set(np.concatenate(list(replace(whole, position=lambda: (1, 0))))) != set(drawn)
