import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulgurite import VerificationAccuracy


def protocol(scores, same, folds=10, interleaved=False):
    """The published procedure, one threshold at a time."""
    distances, same = 2 - 2 * scores.double().numpy(), same.numpy()
    grid = np.arange(0, 4, 0.01)
    right = np.stack([(distances < t) == same for t in grid])
    everyone = np.arange(len(same))
    tests = [everyone[i::folds] for i in range(folds)] if interleaved else np.array_split(everyone, folds)
    accuracies = [right[np.delete(right, test, 1).sum(1).argmax(), test].mean() for test in tests]
    threshold = 1 - grid[right.sum(1).argmax()] / 2
    return {"accuracy": np.mean(accuracies), "std": np.std(accuracies), "threshold": threshold}


def make_pairs(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    same = torch.rand(count, generator=generator) < 0.4
    same[:3] = torch.tensor([True, False, True])  # never sorted by outcome
    return (torch.randn(count, generator=generator) * 0.3 + 0.4 * same).clamp(-1, 1), same


def numbers(result):
    return pytest.approx({name: value.item() for name, value in result.items()}, abs=1e-6)


@given(st.integers(10, 200), st.integers(2, 10), st.sampled_from([4, 200, 10**6]), st.integers(0, 99))
def test_equals_the_protocol_with_ties_and_scores_on_the_grid(count, folds, levels, seed):
    scores, same = make_pairs(count, seed)
    scores = (scores * levels).round() / levels
    assert protocol(scores, same, folds) == numbers(VerificationAccuracy(folds)(scores, same))


@pytest.mark.parametrize("same_first", [True, False])
def test_a_list_sorted_by_outcome_gets_interleaved_folds(same_first):
    scores, same = make_pairs(157)
    order = same.int().argsort(descending=same_first, stable=True)
    scores, same = scores[order], same[order]
    result = numbers(VerificationAccuracy()(scores, same))
    assert protocol(scores, same, interleaved=True) == result
    assert protocol(scores, same) != result


def test_a_score_equal_to_the_threshold_is_called_different():
    same = torch.arange(20) % 2 == 0
    result = VerificationAccuracy()(torch.where(same, 0.5, 0.25), same)
    assert numbers(result) == {"accuracy": 1, "std": 0, "threshold": 0.495}


@pytest.mark.parametrize(("gap", "spread"), [(0.6, 0.1), (0.3, 0.1), (0.1, 0.2), (0, 0.044)])
def test_lists_the_size_of_lfw_keep_the_published_figures(gap, spread):
    same = torch.arange(6000) // 300 % 2 == 0
    for _ in range(3):
        scores = (torch.randn(6000) * spread + gap * same).clamp(-1, 1)
        assert protocol(scores, same) == numbers(VerificationAccuracy()(scores, same))


@pytest.mark.parametrize("centre", [0.9985, 0.3025, -0.998])
@pytest.mark.parametrize("shrink", [1e-3, 1e-5])
def test_crowded_scores_give_what_they_give_spread_out(centre, shrink):
    scores, same = make_pairs(2000)
    expected = protocol(scores, same)
    crowded = centre + shrink * scores
    crowded[:2] = torch.tensor([1, -1])  # outliers do not hide the crowd
    result = VerificationAccuracy()(crowded, same)
    assert result["accuracy"].item() == pytest.approx(expected["accuracy"], abs=0.01)
    assert ((crowded > result["threshold"]) == same).float().mean() >= expected["accuracy"]


@pytest.mark.parametrize("count", [10, 40])
@pytest.mark.parametrize("steps", [1, 2, 3, 25_000])
@pytest.mark.parametrize("top", [1, 1 - 2**-24, 0.9995])
def test_the_threshold_separates_even_neighbouring_floats(count, steps, top):
    same = torch.arange(count) % 2 == 0
    scores = torch.where(same, top, top - steps * 2**-24)
    result = VerificationAccuracy()(scores, same)
    assert result["accuracy"] == 1
    assert torch.equal(scores > result["threshold"], same)


def test_equal_scores_are_never_told_apart_by_their_order():
    same = torch.arange(200) < 100
    assert VerificationAccuracy()(torch.full((200,), 0.999), same)["accuracy"] == 0.5


@pytest.mark.parametrize("folds", [1, 0, 2.5, "10"])
def test_refuses_unusable_folds(folds):
    with pytest.raises(ValueError, match="folds must be"):
        VerificationAccuracy(folds)


def test_refuses_too_few_pairs():
    with pytest.raises(ValueError, match="at least 10 pairs, but there are 9"):
        VerificationAccuracy()(*make_pairs(9))


def test_refuses_scores_that_are_not_cosines():
    scores, same = make_pairs(30)
    with pytest.raises(ValueError, match="normalised"):
        VerificationAccuracy()(scores * 64, same)
