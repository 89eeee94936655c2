import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulgurite import TARAtFAR

from .test_verification_accuracy import make_pairs


@given(st.integers(3, 300), st.sampled_from([2, 20, 10**6]), st.floats(1e-3, 0.999), st.integers(0, 99))
def test_takes_the_lowest_threshold_that_keeps_to_the_rate(count, levels, far, seed):
    scores, same = make_pairs(count, seed)
    scores = (scores * levels).round() / levels
    fars = (0.1, far, 0.01)
    result = TARAtFAR(fars)(scores, same)
    different = scores[~same]
    for i, rate in enumerate(fars):
        threshold = min(t for t in scores if int((different > t).sum()) / len(different) <= rate)
        assert result["threshold"][i] == threshold
        assert result["tar"][i].item() == pytest.approx((scores[same] > threshold).double().mean().item())
        assert result["supported"][i] == (1 / len(different) <= rate)


@pytest.mark.parametrize(
    ("far", "count", "accepted"),
    [(0.29, 100, 29), (0.57, 100, 57), (1e-3, 1000, 1), (1e-3, 999, 0), (1 / 49, 49, 1)],
)
def test_rounding_neither_loses_nor_adds_a_false_accept(far, count, accepted):
    scores = torch.linspace(-1, 1, count + 1)
    result = TARAtFAR([far])(scores, scores == 1)
    assert (scores[:-1] > result["threshold"]).sum() == accepted
    assert result["supported"].tolist() == [accepted > 0]


@pytest.mark.parametrize(("same_score", "tar"), [(0.9, 1), (0.25, 0)])
def test_separated_and_tied_scores(same_score, tar):
    same = torch.arange(250) < 50
    result = TARAtFAR()(torch.where(same, same_score, 0.25), same)
    assert result["tar"].tolist() == [tar] * 3
    assert result["threshold"].tolist() == [0.25] * 3
    assert result["supported"].tolist() == [True, True, False]


def test_a_single_rate_keeps_its_dimension_in_copies_too():
    metric = TARAtFAR(0.1)
    metric.update(*make_pairs(41))
    for one in (metric, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert [value.shape for value in one.compute().values()] == [(1,)] * 3


@pytest.mark.parametrize("fars", [(), (0,), (0.1, 1), (float("nan"),), -0.1])
def test_refuses_unusable_rates(fars):
    with pytest.raises(ValueError, match="between 0 and 1"):
        TARAtFAR(fars)


@pytest.mark.parametrize("outcome", [True, False])
def test_refuses_pairs_of_one_kind(outcome):
    with pytest.raises(ValueError, match="both kinds"):
        TARAtFAR()(torch.rand(7), torch.full((7,), outcome))


def test_a_float32_rate_means_its_digits():
    assert TARAtFAR(torch.tensor([0.01, 0.3])).fars == (0.01, 0.3)


def test_separates_cosines_just_below_one():
    same = torch.arange(400) % 2 == 0
    scores = 1 - torch.where(same, 1, 3) * 1e-6 - torch.rand(400) * 1e-6
    result = TARAtFAR(0.01)(scores, same)
    assert result["tar"] == 1
    assert (scores[~same] > result["threshold"]).sum() <= 2
